"""Checking that the photos which a store holds by name are the ones that it was made from."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from tqdm import tqdm

from uniter.data.store import FeatureStore, Regions
from uniter.data.store.photos import UNKNOWN, file_stamp, write_photos
from uniter.extract.loading import map_ahead
from uniter.extract.sources import SourceFile

DETECTED_AT_A_TIME = 256
# Of a feature's length: two extractions of a photo, on other hardware or in other precision.
SAME_FEATURE = 0.2

Detect = Callable[[Sequence[SourceFile]], Iterator[tuple[str, Regions]]]


class PhotoReader:
    """Reads files, and notes the checksum and the stamp of what it has read.

    Attributes:
        photos: both numbers, by key. The caller takes them out.
    """

    def __init__(self) -> None:
        self.photos: dict[str, tuple[int, int]] = {}
        self._is_folder = lru_cache(1)(Path.is_dir)

    def watched(self, file: SourceFile) -> SourceFile:
        return file._replace(read=partial(self._read, file))

    def status(self, file: SourceFile) -> os.stat_result | None:
        """Return the status of the file, or of the archive that holds it."""
        path = file.source / file.key if self._is_folder(file.source) else file.source
        try:
            return path.stat()
        except OSError:
            return None

    def stamp(self, file: SourceFile) -> int:
        status = self.status(file)
        return file_stamp(file.key.encode(), status) if status else UNKNOWN

    def _read(self, file: SourceFile) -> bytes:
        stamp = self.stamp(file)  # first, so that a change during the read shows next time
        content = file.read()
        self.photos[file.key] = xxhash.xxh3_64_intdigest(content), stamp
        return content


def find_changed(
    files: Sequence[SourceFile], store: FeatureStore, detect: Detect
) -> list[SourceFile]:
    """Return the files that are other photos than those stored under their keys.

    A file is read only if its stamp has changed. One that cannot be read keeps its features.
    """
    rows = np.asarray(pc.index_in(pa.array([file.key for file in files]), store.keys))
    photos, reader = store.photos[rows], PhotoReader()
    is_known = photos["checksum"] != UNKNOWN
    stamps = np.fromiter(map(reader.stamp, files), np.uint64)
    is_touched = (stamps != photos["stamp"]) | (stamps == UNKNOWN)
    touched = np.flatnonzero(is_known & is_touched).tolist()
    checksums = map_ahead(lambda number: xxhash.xxh3_64_intdigest(files[number].read()), touched)
    shown = tqdm(checksums, "Comparing", len(touched), unit=" images", leave=False, delay=1)
    changed = [
        files[number]
        for number, checksum in zip(touched, shown, strict=True)
        if not checksum.exception() and checksum.result() != int(photos["checksum"][number])
    ]
    unknown = {int(rows[number]): files[number] for number in np.flatnonzero(~is_known).tolist()}
    return changed + _detect_again(unknown, store, detect)


def _detect_again(
    files: dict[int, SourceFile], store: FeatureStore, detect: Detect
) -> list[SourceFile]:
    """Find the changed ones among photos without a checksum, given by their rows.

    This takes all that were touched after their shard was written, and a sample of the others.
    Those that are the same get their checksums, and so are never detected again.
    """
    reader, changed = PhotoReader(), list[SourceFile]()
    written = cache(os.path.getmtime)
    lateness = {
        row: status.st_ctime - written(str(store.shard_of(row)))
        for row, file in files.items()
        if (status := reader.status(file))
    }
    order = sorted(lateness, key=lateness.__getitem__, reverse=True)
    touched = sum(late >= 0 for late in lateness.values())
    with tqdm(desc="Comparing", total=touched, unit=" images", leave=False, delay=1) as progress:
        for start in range(0, len(order), DETECTED_AT_A_TIME):
            rows = {files[row].key: row for row in order[start : start + DETECTED_AT_A_TIME]}
            same = {}
            for key, regions in detect([reader.watched(files[row]) for row in rows.values()]):
                if _differ(store[rows[key]], regions):
                    changed.append(files[rows[key]])
                else:
                    same[rows[key]] = reader.photos.pop(key)
            _record(store, same)
            progress.update(len(rows))
            if start + len(rows) >= touched and not (changed and changed[-1].key in rows):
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


def _differ(stored: Regions, found: Regions) -> bool:
    if (stored.width, stored.height) != (found.width, found.height):
        return True
    ours, theirs = (np.asarray(regions.features, np.float32) for regions in (stored, found))
    nearest = np.array([np.linalg.norm(theirs - feature, axis=1).min() for feature in ours])
    return bool(np.mean(nearest > SAME_FEATURE * np.linalg.norm(ours, axis=1)) >= 0.5)
