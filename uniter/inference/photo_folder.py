"""Listing a folder's photos, and keeping their regions in a search index."""

import io
import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import dropwhile
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image
from tqdm import tqdm

from uniter.data.cache import entry_name
from uniter.data.store import FeatureStore, Manifest, StoreWriter
from uniter.data.store.format import MANIFEST, file_stamp
from uniter.errors import UniterError
from uniter.extract.decode import FORMATS, SUFFIXES, decode_reduced, raised_limits
from uniter.extract.loop import find_regions
from uniter.extract.sources import walk_folder
from uniter.inference.regions import RegionFinder
from uniter.inference.search_index import Index, Memo, missing_places, places_in

DECODING = 2  # rises when `decode_reduced` starts to show unusual pictures otherwise


class Listing:
    """The photos that `uniter extract` would take from a folder, but not from archives or `skip`.

    Attributes:
        stamps: one for each of `paths`, which changes whenever that file does.
        problems: what is wrong with a photo, by its path.
    """

    def __init__(self, folder: Path, skip: Path) -> None:
        self.paths: list[str] = []
        self.stamps: list[int] = []
        self.problems: dict[str, str] = {}
        self._other_files: Counter[str] = Counter()
        suffixes = tuple(SUFFIXES)
        for entry in walk_folder(str(folder), (os.path.realpath(skip),)):
            if not entry.name.lower().endswith(suffixes):
                _, dot, ending = entry.name.lower().rpartition(".")
                self._other_files[dot + ending if dot else "without extension"] += 1
                continue
            try:
                status = entry.stat()
            except OSError as error:
                self.problems[entry.path] = str(error.strerror)
                continue
            if stat.S_ISREG(status.st_mode):
                self.stamps.append(file_stamp(os.fsencode(entry.name), status))
                self.paths.append(entry.path)
            else:
                self.problems[entry.path] = "This is not a plain file."

    def hashes(self, numbers: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield the number and the hash of each of these photos that can be read."""
        for number in numbers.tolist():
            try:
                yield number, _hash(Path(self.paths[number]).read_bytes())
            except OSError as error:
                self.problems[self.paths[number]] = str(error.strerror)

    def left_out(self) -> list[str]:
        lines = [f"{_escaped(path)}: {problem}" for path, problem in sorted(self.problems.items())]
        counts = ", ".join(f"{n:,} {_escaped(kind)}" for kind, n in self._other_files.most_common())
        return [f"files that are not in a known photo format: {counts}"] * bool(counts) + lines


class FolderFeatures:
    """A feature store in an index, whose keys are hashes of the photos' bytes.

    A photo that was renamed, copied or touched is therefore read again, but not detected again.
    """

    def __init__(self, index: Index, finder: RegionFinder) -> None:
        if not finder.rule:
            raise UniterError(
                "This model was trained on boxes that were supplied, not detected. Search a store "
                "from `uniter extract --boxes`, or let the detector find some: --num-boxes 10-100."
            )
        self._index, self._finder, self._rule = index, finder, finder.rule
        identity, settings, width = finder.identity, asdict(finder.rule), finder.config.feature_size
        name = entry_name(sorted(identity.items()), settings)
        self._folder = index.folder / f"features-{name[:16]}"
        # A search has no use for soft labels, which are a third of a store.
        self._manifest = Manifest(
            detector=identity, settings=settings, feature_size=width, num_classes=0
        )
        self._hashes = Memo(index, f"hashes-{DECODING}", "<u8")

    def update(self, listing: Listing) -> tuple[FeatureStore | None, np.ndarray, np.ndarray]:
        """Add the new photos. Return the store, and the usable photos' rows and listed numbers.

        `listing.problems` is told what is wrong with the others.
        """
        known = self._hashes.rows(np.array(listing.stamps, np.uint64), listing.hashes, "Reading")
        numbers = np.flatnonzero(known >= 0)
        keys = np.concatenate(self._hashes.pieces)[known[numbers]]
        failures: dict[int, str] = {}

        def read(place: int) -> bytes:
            content = Path(listing.paths[numbers[place]]).read_bytes()
            if _hash(content) != int(keys[place]):
                raise UniterError("The file changed while it was being indexed. Search again.")
            return content

        def fail(place: int, error: Exception) -> None:
            failures[keys[place]] = str(error)

        def is_damaged(place: int) -> bool:
            try:
                decode_reduced(read(place))
            except (UniterError, OSError) as error:
                fail(place, error)
            return keys[place] in failures

        store, rows = self._find(keys)
        # Damaged photos are tried by every search, and must not make it load the detector.
        if new := list(dropwhile(is_damaged, missing_places(keys, rows).tolist())):
            with self._index.writing(), StoreWriter(self._folder, self._manifest) as writer:
                # Another search may have added some while this one waited for the lock.
                if new := [place for place in new if str(keys[place]) not in writer.keys]:
                    detected = find_regions(
                        self._finder.detector, new, read, self._rule, on_error=fail
                    )
                    progress = tqdm(detected, "Extracting", len(new), unit=" photos", delay=1)
                    for place, regions in progress:
                        writer.add(str(keys[place]), regions)
            store, rows = self._find(keys)
        for place in np.flatnonzero(rows < 0).tolist():
            listing.problems[listing.paths[numbers[place]]] = failures[keys[place]]
        return store, rows[rows >= 0], numbers[rows >= 0]

    def _find(self, keys: np.ndarray) -> tuple[FeatureStore | None, np.ndarray]:
        if not (self._folder / MANIFEST).exists():
            return None, np.full(len(keys), -1)
        store = FeatureStore(self._folder)
        return store, places_in(store.keys, keys)


def _hash(content: bytes) -> int:
    """Hash a photo. An unusual one gets a new hash with each `DECODING`, and is detected again."""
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


def _escaped(name: str) -> str:
    return repr(name)[1:-1]
