"""Checking that the photos which a store holds by name are the ones that it was made from."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from tqdm import tqdm

from uniter.data.store import FeatureStore, Regions
from uniter.data.store.photos import UNKNOWN, file_stamp
from uniter.extract.loading import map_ahead
from uniter.extract.sources import SourceFile

logger = logging.getLogger(__name__)

MOST_DETECTED_AGAIN = 256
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

    def last_change(number: int) -> int:
        status = reader.status(files[number])
        return status.st_ctime_ns if status else 0

    unknown = sorted(np.flatnonzero(~is_known).tolist(), key=last_change, reverse=True)
    for start in range(0, len(unknown), MOST_DETECTED_AGAIN):
        numbers = {files[n].key: n for n in unknown[start : start + MOST_DETECTED_AGAIN]}
        found = detect([files[number] for number in numbers.values()])
        others = [key for key, regions in found if _differ(store[rows[numbers[key]]], regions)]
        changed += [files[numbers[key]] for key in others]
        if not others:
            if rest := len(unknown) - start - len(numbers):
                message = (
                    "%s has no checksums of %s older photos. They are taken to be unchanged, as "
                    "the %d that were changed after them are."
                )
                logger.warning(message, store.folder, f"{rest:,}", len(numbers))
            break
    return changed


def _differ(stored: Regions, found: Regions) -> bool:
    if (stored.width, stored.height) != (found.width, found.height):
        return True
    ours, theirs = (np.asarray(regions.features, np.float32) for regions in (stored, found))
    nearest = np.array([np.linalg.norm(theirs - feature, axis=1).min() for feature in ours])
    return bool(np.mean(nearest > SAME_FEATURE * np.linalg.norm(ours, axis=1)) >= 0.5)
