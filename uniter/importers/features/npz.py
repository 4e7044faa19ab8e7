"""A folder of the original UNITER's extractor: one npz file for each image."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.importers.features.original import Cut, first_regions, read_npz
from uniter.importers.features.source import Image, Source


@contextmanager
def open_npz(folder: Path) -> Iterator[Source]:
    # Archives from macOS have a hidden ._NAME beside each file.
    files = sorted(folder.glob("[!.]*.npz"))
    if not files:
        raise UniterError(f"There are no npz files in {folder}. Give the folder that holds them.")
    yield Source(map(_image, files), len(files))


def _image(file: Path) -> Image:
    cut = Cut.usual(file.name)

    def decode() -> Regions:
        try:
            arrays = read_npz(file.read_bytes())
        except OSError as error:
            raise UniterError(f"{error.strerror or error}. Copy it again.") from error
        return first_regions(arrays, cut.count(arrays))

    return Image(file.name, str(file), cut.settings(file.name), decode)
