"""A folder's regions, in a feature store whose keys are hashes of the photos' bytes.

A photo that was renamed, copied or touched is therefore read again, but not detected again.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np
import xxhash
from PIL import Image
from tqdm import tqdm

from uniter.data.cache import entry_name
from uniter.data.store import FeatureStore, Manifest, StoreWriter
from uniter.data.store.format import MANIFEST
from uniter.errors import UniterError
from uniter.extract.decode import FORMATS, decode_reduced, raised_limits
from uniter.extract.loop import find_regions
from uniter.extract.sources import SourceFile
from uniter.inference.regions import RegionFinder
from uniter.inference.search.index import Index, Memo, lacking, places_in
from uniter.inference.search.listing import Listing

DECODING = 2  # rises when `decode_reduced` starts to show unusual pictures otherwise


class FolderFeatures:
    def __init__(self, index: Index, finder: RegionFinder) -> None:
        self._index, self._finder = index, finder
        if not (rule := finder.rule()):
            raise UniterError(
                "This model was trained on boxes that were supplied, not detected. Search a store "
                "from `uniter extract --boxes`, or let the detector find some: --num-boxes 10-100."
            )
        self._rule, identity = rule, finder.identity
        name = entry_name(sorted(identity.items()), asdict(rule))
        self._folder = index.folder / f"features-{name[:16]}"
        # A search has no use for soft labels, which are a third of a store.
        self._manifest = Manifest(
            detector=identity,
            settings=asdict(rule),
            feature_size=finder.config.feature_size,
            num_classes=0,
        )
        self._hashes = Memo(index, f"hashes-{DECODING}", "<u8")

    def update(self, listing: Listing) -> tuple[np.ndarray, FeatureStore | None]:
        """Each photo's row in the store. At -1, `listing.problems` is told why."""
        stamps = np.array(listing.stamps, np.uint64)
        known = self._hashes.rows(stamps, partial(_hash, listing), "Reading")
        numbers, rows = np.flatnonzero(known >= 0), np.full(len(known), -1)
        keys = np.concatenate(self._hashes.pieces)[known[numbers]]
        found, store = self._find(keys)
        failures: dict[str, str] = {}

        def fail(file: SourceFile, error: BaseException) -> None:
            failures[file.key] = str(error)

        def is_damaged(file: SourceFile) -> bool:
            try:
                decode_reduced(file.read())
            except (UniterError, OSError) as error:
                fail(file, error)
            return file.key in failures

        # Damaged photos are tried by every search, and must not make it load the detector.
        new = (_file(listing, int(numbers[at]), int(keys[at])) for at in lacking(keys, found))
        if files := list(dropwhile(is_damaged, new)):
            with self._index.writing(), StoreWriter(self._folder, self._manifest) as writer:
                self._extract([file for file in files if file.key not in writer.keys], writer, fail)
            found, store = self._find(keys)
        for place in np.flatnonzero(found < 0).tolist():
            listing.problems[listing.paths[numbers[place]]] = failures[str(keys[place])]
        rows[numbers] = found
        return rows, store

    def _find(self, keys: np.ndarray) -> tuple[np.ndarray, FeatureStore | None]:
        if not (self._folder / MANIFEST).exists():
            return np.full(len(keys), -1), None
        store = FeatureStore(self._folder)
        return places_in(store.keys, keys), store

    def _extract(self, files: list[SourceFile], writer: StoreWriter, fail: Any) -> None:
        if not files:
            return
        detector = self._finder.detector
        found = find_regions(detector, files, lambda file: file.read(), self._rule, on_error=fail)
        for file, regions in tqdm(found, "Extracting", len(files), unit=" photos", delay=1):
            writer.add(file.key, regions)


def _hash(listing: Listing, numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    for number in numbers.tolist():
        try:
            yield number, _key(listing.path(number).read_bytes())
        except OSError as error:
            listing.problems[listing.paths[number]] = str(error.strerror)


def _key(content: bytes) -> int:
    """Hash a photo. An unusual one gets a new key with each `DECODING`, and is detected again."""
    is_unusual = False
    with (
        raised_limits(),
        suppress(Exception),
        Image.open(io.BytesIO(content), formats=FORMATS) as image,
    ):
        is_deep = image.mode.startswith(("I", "F")) or ";16" in str(image.tile)
        is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
        is_unusual = is_deep or is_animated or image.has_transparency_data
    return xxhash.xxh3_64_intdigest(content, DECODING if is_unusual else 0)


def _file(listing: Listing, number: int, key: int) -> SourceFile:
    def read() -> bytes:
        content = listing.path(number).read_bytes()
        if _key(content) != key:
            raise UniterError("The file changed while it was being indexed. Search again.")
        return content

    return SourceFile(str(key), listing.folder, read)
