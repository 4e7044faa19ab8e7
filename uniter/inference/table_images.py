"""The regions of a table's images: from stores, or from photos through the detector."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from uniter.data.image_keys import match_keys
from uniter.data.memory import MemoryData, listed
from uniter.data.store import FeatureStore, Manifest, Regions, StoreWriter
from uniter.data.store.union import StoreUnion
from uniter.errors import UniterError
from uniter.extract import SuppliedBoxes
from uniter.extract.decode import decode_reduced
from uniter.extract.loop import map_ahead
from uniter.extract.sources import SourceFile, open_images
from uniter.inference.examples import task_class
from uniter.inference.regions import RegionFinder


def use_stores(data: MemoryData, finder: RegionFinder, folders: Sequence[Path | str]) -> None:
    """For VCR, each store gives its regions of the one image."""
    stores = _open_stores(finder, folders)
    starts = np.cumsum([0, *map(len, stores[:-1])])
    rows = [_match(data, store.keys, str(store.folder)) for store in stores]
    data.set_images(
        StoreUnion(stores), np.hstack([own + at for own, at in zip(rows, starts, strict=True)])
    )


def stored_regions(
    finder: RegionFinder, folders: Sequence[Path | str], names: Sequence[str]
) -> list[Regions]:
    """Those of the images of one example, from each store."""
    regions = []
    for store in _open_stores(finder, folders):
        rows = match_keys(pa.array(names, pa.string()), store.keys).tolist()
        if -1 in rows:
            raise UniterError(f"{store.folder} has no image {names[rows.index(-1)]!r}. Extract it.")
        regions += [store.finite_regions(row) for row in rows]
    return regions


def _open_stores(finder: RegionFinder, folders: Sequence[Path | str]) -> list[FeatureStore]:
    several = task_class(finder.config).required.store_per_image
    count = len(finder.config.box_settings or folders[:2]) if several else 1
    if len(folders) != count:
        raise UniterError(f"Give this model {count} feature store(s), not {len(folders)}.")
    stores = list(map(FeatureStore, folders))
    for store in stores:
        finder.check(f"{store.folder} holds", store.manifest)
    return stores


def use_photos(
    data: MemoryData,
    finder: RegionFinder,
    sources: Sequence[Path],
    folder: Path,
    supplied: SuppliedBoxes | None,
    scratch: Path,
) -> None:
    """The regions go to a store in `scratch`, so that memory does not grow with the photos.

    Args:
        sources: where to look for the table's names. Without any, they are paths from `folder`.
    """
    with _photos(data, sources, folder) as (files, numbers):
        used, numbers = np.unique(numbers, return_inverse=True)
        files = [files[number] for number in used.tolist()]
        stores = finder.stores(data.required.store_per_image)
        with_boxes = [bool(supplied) and finder.takes_boxes(store) for store in stores]
        for store, has_boxes in zip(stores, with_boxes, strict=True):
            finder.check_can_find(store, has_boxes)
        if supplied:
            known = supplied.match([file.key for file in files])
            lacking = np.array([file.key not in known for file in files])[numbers].any(1)
            data.refuse(data.all_rows[lacking], f"have no boxes in {supplied.path}", "Add some.")
            supplied.check_sample(files)
        sizes = _checked_sizes(data, files, numbers)
        boxes: Any = supplied and [
            supplied.normalised(file.key, *size) * (size * 2)
            for file, size in zip(files, sizes, strict=True)
        ]

        manifest = Manifest(detector={}, feature_size=finder.config.feature_size, num_classes=0)
        order: list[int] = []
        with StoreWriter(scratch, manifest) as writer:
            for store, has_boxes in zip(stores, with_boxes, strict=True):
                found = finder.stream(
                    (f.read() for f in files), boxes if has_boxes else None, store
                )
                for number, regions in tqdm(
                    found, "Detecting", len(files), unit=" photos", delay=1
                ):
                    order.append(len(order) // len(files) * len(files) + number)
                    writer.add(str(order[-1]), regions)
    rows = np.argsort(order).reshape(len(stores), -1)
    data.set_images(StoreUnion([FeatureStore(scratch)]), np.hstack([own[numbers] for own in rows]))


@contextmanager
def _photos(
    data: MemoryData, sources: Sequence[Path], folder: Path
) -> Iterator[tuple[list[SourceFile], np.ndarray]]:
    """Files, and the numbers [rows, images of each] of each row's."""
    if sources:
        with open_images(sources) as files:
            keys = pa.array([file.key for file in files])
            yield files, _match(data, keys, " or ".join(map(str, sources)))
        return
    names = data.column("images", data.all_rows).flatten().unique().to_pylist()
    paths = {name: folder / name for name in names if (folder / name).is_file()}
    files = [SourceFile(name, folder, path.read_bytes) for name, path in paths.items()]
    numbers = {name: number for number, name in enumerate(paths)}
    cells = data.column("images", data.all_rows).to_pylist()
    found = np.array([[numbers.get(name, -1) for name in row] for row in cells])
    remedy = "Correct the paths, or name the photos' folder with --images."
    data.refuse(data.all_rows[(found < 0).any(1)], f"have no image file from {folder}", remedy)
    yield files, found


def _match(data: MemoryData, keys: pa.Array, source: str) -> np.ndarray:
    names = data.column("images", data.all_rows).flatten()
    found = match_keys(names, keys).reshape(len(data.all_rows), -1)
    remedy = "Add the images, or correct or delete the rows."
    data.refuse(data.all_rows[(found < 0).any(1)], f"have an image that {source} lacks", remedy)
    return found


def _checked_sizes(
    data: MemoryData, files: Sequence[SourceFile], numbers: np.ndarray
) -> list[tuple[int, int]]:
    """Decodes each photo, which shows a cut-off file and is quick beside the detector."""
    futures = map_ahead(lambda file: decode_reduced(file.read(), file.key).size, files)
    sizes, problems = [], []
    first_rows = np.unique(numbers, return_index=True)[1] // numbers.shape[1]
    shown = tqdm(futures, "Checking", len(files), unit=" photos", leave=False, delay=1)
    for row, (_, future) in zip(first_rows.tolist(), shown, strict=True):
        if error := future.exception():
            problems.append(f"{data.place(row)}: {error}")
        else:
            sizes.append(future.result())
    if problems:
        raise UniterError(f"Some photos cannot be read.\n{listed(problems)}")
    return sizes
