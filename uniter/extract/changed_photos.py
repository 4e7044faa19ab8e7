"""A store holds photos by name, so a second run checks that they are still the same photos."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from tqdm import tqdm

from uniter.data.store import FeatureStore, Regions
from uniter.data.store.format import UNKNOWN, file_stamp, write_photos
from uniter.extract.loop import map_ahead
from uniter.extract.sources import SourceFile

DETECTED_AT_A_TIME = 256
# Of a feature's length: two extractions of a photo, on other hardware or in other precision.
SAME_FEATURE = 0.2

# Takes keys and the function that reads them, as `find_regions` does.
Detect = Callable[[Iterable[str], Callable[[str], bytes]], Iterator[tuple[str, Regions]]]


class PhotoReader:
    """A reader of files by key, which notes the checksum and the stamp of each in `photos`."""

    def __init__(self, files: Iterable[SourceFile]) -> None:
        self.files = {file.key: file for file in files}
        self.photos: dict[str, tuple[int, int]] = {}
        self._is_folder = lru_cache(1)(Path.is_dir)

    def read(self, key: str) -> bytes:
        stamp = self.stamp(key)  # first, so that a change during the read shows next time
        content = self.files[key].read()
        self.photos[key] = xxhash.xxh3_64_intdigest(content), stamp
        return content

    def stamp(self, key: str) -> int:
        status = self.status(key)
        return file_stamp(key.encode(), status) if status else UNKNOWN

    def status(self, key: str) -> os.stat_result | None:
        """Return the status of a file, or of the archive that holds it."""
        if not isinstance(source := self.files[key].source, Path):
            return None
        try:
            return (source / key if self._is_folder(source) else source).stat()
        except OSError:
            return None


def find_changed(
    keys: Sequence[str], reader: PhotoReader, store: FeatureStore, detect: Detect
) -> list[str]:
    """Return the keys whose files are other photos than those in the store.

    A file is read only if its stamp has changed. One that cannot be read keeps its features.
    """
    rows = np.asarray(pc.index_in(pa.array(keys), store.keys))
    photos = store.photos[rows]
    is_known = photos["checksum"] != UNKNOWN
    stamps = np.fromiter(map(reader.stamp, keys), np.uint64)
    is_touched = (stamps != photos["stamp"]) | (stamps == UNKNOWN)
    touched = np.flatnonzero(is_known & is_touched).tolist()
    checksums = map_ahead(lambda n: xxhash.xxh3_64_intdigest(reader.files[keys[n]].read()), touched)
    progress = tqdm(checksums, "Comparing", len(touched), unit=" images", leave=False, delay=1)
    changed = [
        keys[number]
        for number, checksum in progress
        if not checksum.exception() and checksum.result() != int(photos["checksum"][number])
    ]
    unknown = {keys[number]: int(rows[number]) for number in np.flatnonzero(~is_known).tolist()}
    return changed + _detect_again(unknown, reader, store, detect)


def _detect_again(
    rows: dict[str, int], reader: PhotoReader, store: FeatureStore, detect: Detect
) -> list[str]:
    """Find the changed photos among those whose `rows` in the store have no checksum.

    This takes all that were touched after their shard was written, and a sample of the others.
    Those that are the same get their checksums, and so are never detected again.
    """
    written = cache(os.path.getmtime)
    lateness = {
        key: status.st_ctime - written(str(store.shard_of(row)))
        for key, row in rows.items()
        if (status := reader.status(key))
    }
    latest_first = sorted(lateness, key=lateness.__getitem__, reverse=True)
    touched = sum(late >= 0 for late in lateness.values())
    changed: list[str] = []
    with tqdm(desc="Comparing", total=touched, unit=" images", leave=False, delay=1) as progress:
        for start in range(0, len(latest_first), DETECTED_AT_A_TIME):
            keys, unchanged = latest_first[start : start + DETECTED_AT_A_TIME], {}
            for key, regions in detect(keys, reader.read):
                if _differ(store[rows[key]], regions):
                    changed.append(key)
                else:
                    unchanged[rows[key]] = reader.photos.pop(key)
            _record(store, unchanged)
            progress.update(len(keys))
            if start + len(keys) >= touched and not (changed and changed[-1] in keys):
                break
    return changed


def _record(store: FeatureStore, photos: dict[int, tuple[int, int]]) -> None:
    for row, photo in photos.items():
        store.photos[row] = photo
    for number in np.unique(store.shard_numbers[list(photos)]):
        start, end = store.shard_numbers.searchsorted([number, number + 1])
        # Another part may be clearing its leftovers. The photos are then compared again next time.
        with suppress(FileNotFoundError):
            write_photos(Path(str(store.shard_of(start))), store.photos[start:end])


def _differ(stored: Regions, detected: Regions) -> bool:
    """Tell whether the sizes differ, or half of the stored features have no near match."""
    if (stored.width, stored.height) != (detected.width, detected.height):
        return True
    old, new = (np.asarray(regions.features, np.float32) for regions in (stored, detected))
    nearest = np.array([np.linalg.norm(new - feature, axis=1).min() for feature in old])
    return bool(np.mean(nearest > SAME_FEATURE * np.linalg.norm(old, axis=1)) >= 0.5)
