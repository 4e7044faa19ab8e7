"""The folder in which searches keep their work, for as long as the user wants it.

Its files are named and verified as the cache's are, so none is stale and readers need no lock.
Unlike the cache's, they are never evicted, and later versions must be able to read them.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike
from tqdm import tqdm

from uniter.data.cache import cache_folder, entry_name, is_intact, map_file, write_checksummed
from uniter.errors import UniterError
from uniter.files import check_format_version, read_json, remove_leftovers, write_json

logger = logging.getLogger(__name__)

FILE, FORMAT_VERSION = "search-index.json", 1
ROWS_PER_PIECE = 4096

Compute = Callable[[np.ndarray], Iterable[tuple[int, Any]]]


class Index:
    """A search index. By default it is in the user's cache, as a collection may be read-only."""

    def __init__(self, folder: Path | str | None, collection: Path) -> None:
        real = collection.resolve()
        name = f"{real.name[:40]}-{entry_name(str(real))[:16]}"
        self.folder = Path(folder or cache_folder("search") / name)
        if self.folder.is_file():
            raise UniterError(f"{self.folder} is a file. Name a folder for the index.")
        # In this order, because another search may be making the index right now.
        is_used = any(self.folder.glob("[!.]*"))
        if (path := self.folder / FILE).exists():
            fields = read_json(path)
            version = fields.get("format_version") if isinstance(fields, dict) else None
            check_format_version(path, version, FORMAT_VERSION)
        elif is_used:
            raise UniterError(f"{self.folder} holds other files. Name a new folder for the index.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the index's lock, and create the index if it is new."""
        lock = FileLock(self.folder / ".lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            logger.warning("Waiting for another search, which is adding to %s", self.folder)
            held = lock.acquire()
        with held:
            if not (self.folder / FILE).exists():
                logger.info("Making the index %s", self.folder)
                write_json(self.folder / FILE, {"format_version": FORMAT_VERSION})
            yield


class Memo:
    """A growing map from 64-bit keys to values, kept in memory-mapped files of an index."""

    def __init__(self, index: Index, name: str, dtype: DTypeLike) -> None:
        self._index, self._folder = index, index.folder / name
        self._record = np.dtype([("key", "<u8"), ("value", dtype)])
        self._pieces = {"": np.zeros(0, self._record)}

    @property
    def pieces(self) -> list[np.ndarray]:
        """Return all values, in pieces. A row counts through the pieces, laid end to end."""
        return [piece["value"] for piece in self._pieces.values()]

    def rows(self, keys: np.ndarray, compute: Compute, label: str) -> np.ndarray:
        """Return each key's row, or -1 if `compute` gave it no value.

        Args:
            compute: takes the places in `keys` that lack a value, and yields (place, value).
            label: for the progress bar.
        """
        if ((rows := self._find(keys)) >= 0).all():
            return rows
        with self._index.writing():
            remove_leftovers(self._folder)
            places = missing_places(keys, self._find(keys))
            computed = tqdm(compute(places), label, len(places), unit=" items", delay=1)
            for batch in batched(computed, ROWS_PER_PIECE):
                records = np.array([(keys[place], value) for place, value in batch], self._record)
                write = partial(Path.write_bytes, data=records.tobytes())
                write_checksummed(self._folder, "bin", write)
        return self._find(keys)

    def _find(self, keys: np.ndarray) -> np.ndarray:
        for path in sorted(self._folder.glob("*.bin")):
            if path.name in self._pieces:
                continue
            if is_intact(path):
                self._pieces[path.name] = np.frombuffer(map_file(path), self._record)
            else:
                logger.warning("%s is damaged, and is made again", path)
                path.unlink(missing_ok=True)
        return places_in(np.concatenate([piece["key"] for piece in self._pieces.values()]), keys)


def places_in(known: np.ndarray | pa.ChunkedArray, keys: np.ndarray) -> np.ndarray:
    """Return the place of each key in `known`, or -1."""
    return pc.index_in(keys, pc.cast(known, pa.uint64())).fill_null(-1).to_numpy()


def missing_places(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the first place of each distinct key whose row is -1."""
    places = np.flatnonzero(rows < 0)
    return np.sort(places[np.unique(keys[places], return_index=True)[1]])
