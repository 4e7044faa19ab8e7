"""The folder in which searches keep their work.

Everything in it is filed under a hash of what it was made from, and is never rewritten. So nothing
can be stale, and readers need no lock.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike
from tqdm import tqdm

from uniter.data.cache import cache_folder, entry_name
from uniter.errors import UniterError
from uniter.files import atomic, check_format_version, read_json, remove_leftovers, write_json

logger = logging.getLogger(__name__)

FILE, FORMAT_VERSION = "search-index.json", 1
ROWS_PER_PIECE = 4096

Compute = Callable[[np.ndarray], Iterable[tuple[int, Any]]]


class Index:
    """By default in the user's cache, since the `collection`'s own folder may be read-only."""

    def __init__(self, folder: Path | str | None, collection: Path) -> None:
        real = collection.resolve()
        own = f"{real.name[:40]}-{entry_name(str(real))[:16]}"
        self.folder = Path(folder or cache_folder("search") / own)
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
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            logger.warning("Waiting for another search, which is adding to %s", self.folder)
            lock.acquire()
        try:
            if not (self.folder / FILE).exists():
                logger.info("Making the index %s", self.folder)
                write_json(self.folder / FILE, {"format_version": FORMAT_VERSION})
            yield
        finally:
            lock.release()


class Memo:
    """Values under 64-bit keys, in memory-mapped files that are named after their checksums."""

    def __init__(self, index: Index, name: str, dtype: DTypeLike) -> None:
        self._index, self._folder = index, index.folder / name
        self._record = np.dtype([("key", "<u8"), ("value", dtype)])
        self._pieces = {"": np.zeros(0, self._record)}

    @property
    def pieces(self) -> list[np.ndarray]:
        """All values. A row counts through these, laid end to end."""
        return [piece["value"] for piece in self._pieces.values()]

    def rows(self, keys: np.ndarray, compute: Compute, doing: str) -> np.ndarray:
        """Each key's row, or -1 if `compute` gave it no value.

        Args:
            compute: takes the places in `keys` that lack a value, and yields each with its own.
        """
        if ((rows := self._find(keys)) >= 0).all():
            return rows
        with self._index.writing():
            remove_leftovers(self._folder)
            places = lacking(keys, self._find(keys))
            found = tqdm(compute(places), doing, len(places), unit=" items", delay=1)
            records = ((keys[place], value) for place, value in found)
            while piece := np.array(list(islice(records, ROWS_PER_PIECE)), self._record).tobytes():
                with atomic(self._folder / f"{xxhash.xxh3_64_hexdigest(piece)}.bin") as scratch:
                    scratch.write_bytes(piece)
        return self._find(keys)

    def _find(self, keys: np.ndarray) -> np.ndarray:
        for path in sorted(self._folder.glob("*.bin")):
            if path.name not in self._pieces:
                self._open(path)
        return places_in(np.concatenate([piece["key"] for piece in self._pieces.values()]), keys)

    def _open(self, path: Path) -> None:
        with pa.memory_map(str(path)) as file:
            content = file.read_buffer()
        if xxhash.xxh3_64_hexdigest(content) == path.stem:
            self._pieces[path.name] = np.frombuffer(content, self._record)
        else:
            logger.warning("%s is damaged, and is made again", path)
            path.unlink(missing_ok=True)


def places_in(known: np.ndarray | pa.ChunkedArray, keys: np.ndarray) -> np.ndarray:
    """Of each key, or -1."""
    return pc.index_in(keys, pc.cast(known, pa.uint64())).fill_null(-1).to_numpy()


def lacking(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The first place of each distinct key whose row is -1."""
    places = np.flatnonzero(rows < 0)
    return np.sort(places[np.unique(keys[places], return_index=True)[1]])
