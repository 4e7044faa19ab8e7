"""The image files in folders, zips and tar shards."""

import logging
import os
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from uniter.errors import UniterError
from uniter.extract.images import SUFFIXES
from uniter.importers.tar_shards import damaged_archive, tar_members

logger = logging.getLogger(__name__)


class SourceFile(NamedTuple):
    """A file in the folder or archive `source`. Any thread may call `read`."""

    key: str
    source: Path
    read: Callable[[], bytes]


@contextmanager
def open_images(sources: Sequence[Path]) -> Iterator[list[SourceFile]]:
    """List every image first, so that a damaged archive stops a run before its slow part."""
    images: dict[str, SourceFile] = {}
    others: Counter[str] = Counter()
    with ExitStack() as stack:
        for file in (file for source in sources for file in _files(source, stack)):
            name = PurePosixPath(file.key)
            if any(map(_is_hidden, name.parts)):
                continue
            if name.suffix.lower() not in SUFFIXES:
                others[name.suffix.lower() or "without extension"] += 1
                continue
            # A name that is not UTF-8 could not be stored.
            key = os.fsencode(name).decode(errors="backslashreplace")
            if key in images:
                raise UniterError(
                    f"{images[key].source} and {file.source} both hold {key}. "
                    "Rename one, or extract them to different stores."
                )
            images[key] = file._replace(key=key)
        if others:
            counts = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common())
            logger.info("Ignoring other files: %s.", counts)
        if not images:
            raise UniterError(
                f"Found no images in {', '.join(map(str, sources))}. "
                "Give a folder, a .zip or uncompressed .tar shards."
            )
        yield list(images.values())


def _is_hidden(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name == "__MACOSX"


def _files(source: Path, stack: ExitStack) -> Iterator[SourceFile]:
    if not source.exists():
        raise UniterError(f"{source} does not exist. Give a folder, a .zip or .tar shards.")
    if source.suffix.lower() == ".zip" and source.is_file():
        yield from _zip_files(source, stack)
        return
    folder, paths = (source, _walk(source)) if source.is_dir() else (source.parent, [source])
    for path in paths:
        if path.suffix.lower() == ".tar":
            yield from _tar_files(path)
        else:
            yield SourceFile(path.relative_to(folder).as_posix(), folder, path.read_bytes)


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Unlike `rglob`, this follows links and fails on a folder that it may not read."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if not _is_hidden(path.name):
            yield from _walk(path, (*above, real)) if path.is_dir() else [path]


def _zip_files(path: Path, stack: ExitStack) -> Iterator[SourceFile]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except zipfile.BadZipFile as error:
        raise damaged_archive(path, error) from error
    for member in archive.infolist():
        if not member.is_dir():
            yield SourceFile(member.filename, path, partial(archive.read, member))


def _tar_files(path: Path) -> Iterator[SourceFile]:
    for member in tar_members(path):
        read = partial(_read_range, path, member.offset_data, member.size)
        yield SourceFile(member.name, path, read)


def _read_range(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
