"""The cache on disk, where a process leaves what it computes or downloads for all the others.

An entry is named by a hash of what it was made from, so it is never stale. One process makes it
under a lock while the others wait, and readers need no lock. Entries that go unused are evicted.
"""

import hashlib
import logging
import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from filelock import BaseFileLock, FileLock
from huggingface_hub import cached_assets_path

from uniter.errors import UniterError
from uniter.files import atomic, remove_path

logger = logging.getLogger(__name__)

NAMING_VERSION = 1  # Search indexes use these names too, so raising this abandons their features.
LARGE = 100_000  # rows, below which computing a table again is as quick as caching it
DAYS_KEPT = 30
DEFAULT_GB = 200  # of pieces: the windows of the paper's 16 streams, on one node
FILL_AFTER_EVICTION = 0.9


def cache_folder(kind: str) -> Path:
    return cached_assets_path("uniter", kind, assets_dir=os.environ.get("UNITER_CACHE") or None)


def entry_name(*facts: object) -> str:
    """Return a hash of `facts`, whose `repr` must be complete and the same in every process."""
    return xxhash.xxh3_128_hexdigest(repr((NAMING_VERSION, facts)).encode())


def cached_file(kind: str, facts: object, name: str, write: Callable[[Path], object]) -> Path:
    """Return the file that `write` makes, once for all processes with the same `facts`.

    The file's name ends in `name`. If it no longer matches its checksum, it is made again.
    """
    entry = cache_folder(kind) / entry_name(facts, name)

    def find() -> Path | None:
        return next(filter(is_intact, entry.glob("*")), None)

    # Ranks verify side by side, and take turns only when there is something to make.
    if not (path := find()):
        with _lock(kind, entry.name):
            if not (path := find()):
                if any(entry.glob("[!.]*")):
                    logger.warning("The cache %s is damaged, and is made again", entry)
                remove_path(entry)
                _evict(entry.parent)
                path = write_checksummed(entry, name, write)
    os.utime(entry)
    return path


def shared_table(kind: str, facts: object, build: Callable[[], pa.Table], large: bool) -> pa.Table:
    """Return `build()` in one chunk. A large table is cached, and a node's ranks map one copy."""
    if not large:
        return build().combine_chunks()

    def write(path: Path) -> None:
        table = build().combine_chunks()
        with pa.ipc.new_file(str(path), table.schema) as file:
            file.write_table(table)

    path = cached_file(kind, facts, "table.arrow", write)
    pa.default_memory_pool().release_unused()
    return pa.ipc.open_file(map_file(path)).read_all()


def shared_arrays(
    kind: str, facts: object, build: Callable[[], dict[str, np.ndarray]], large: bool
) -> dict[str, np.ndarray]:
    """Do what `shared_table` does, for arrays [n, k] that all have the same n."""
    if not large:
        return build()

    def as_table() -> pa.Table:
        lists = pa.FixedSizeListArray.from_arrays
        return pa.table({name: lists(a.ravel(), a.shape[1]) for name, a in build().items()})

    table = shared_table(kind, facts, as_table, large)
    return {
        name: column.chunk(0).values.to_numpy().reshape(-1, column.type.list_size)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def write_checksummed(folder: Path, name: str, write: Callable[[Path], object]) -> Path:
    """Have `write` make the file `folder/CHECKSUM.name`. The caller holds a lock on the folder."""
    with atomic(unnamed := folder / ".unnamed") as scratch:
        write(scratch)
    return unnamed.replace(folder / f"{_checksum(unnamed)}.{name}")


def is_intact(path: Path) -> bool:
    """Return whether a file exists, and has the checksum that `write_checksummed` named it by."""
    checksum = path.name.partition(".")[0]
    try:
        return bool(checksum) and checksum == _checksum(path)
    except FileNotFoundError:
        return False


def map_file(path: Path) -> pa.Buffer:
    """Map a file into memory. The map holds no descriptor, so thousands can be open at once."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


class PieceCache:
    """The part of the cache that holds pieces of remote shards, up to a limit in bytes.

    Readers take a slice of a piece and verify it against the store's index, so a piece needs no
    checksum of its own and is not synced to disk.
    """

    def __init__(self) -> None:
        self._folder, self._state = cache_folder("pieces"), cache_folder("state")
        self._limit = _configured_limit()

    def read(self, name: str, start: int, size: int) -> bytes | None:
        """Return `size` bytes of a piece, or None if the cache does not have them."""
        with suppress(FileNotFoundError), (self._folder / name).open("rb", buffering=0) as file:
            os.utime(file.fileno())
            if len(content := os.pread(file.fileno(), size, start)) == size:
                return content
        return None

    def fetch(self, name: str, size: int, download: Callable[[], bytes]) -> bytes:
        """Return a whole piece, which one process downloads however many want it at once."""
        with _lock("pieces", name) as lock:
            if content := self.read(name, 0, size):
                return content
            # The lock's next holder reuses this name, so killed processes leave little behind.
            scratch = Path(lock.lock_file).with_suffix(".partial")
            scratch.write_bytes(content := download())
            with FileLock(self._state / "pieces-size.lock", poll_interval=0.002):
                self._make_room(size)
                scratch.replace(self._folder / name)
            return content

    def discard(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        # The tally spares a scan for each piece. It can only be too high, which eviction corrects.
        tally = self._state / "pieces-size"
        try:
            used = int(tally.read_text())
        except (FileNotFoundError, ValueError):
            used = _evict(self._folder)
        available = used + shutil.disk_usage(self._folder).free
        limit = self._limit or min(DEFAULT_GB * 1e9, available / 2)
        if used + size > limit:
            used = _evict(self._folder, FILL_AFTER_EVICTION * limit - size)
        tally.write_text(str(used + size))


def _lock(kind: str, name: str) -> BaseFileLock:
    # Names are hashes, so 4,096 lock files serve any number of entries.
    return FileLock(cache_folder("state") / f"{kind}-{name[:3]}.lock")


def _evict(folder: Path, max_bytes: float = math.inf) -> int:
    """Remove expired entries, and the least recently used over a limit. Return the bytes left."""
    entries = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
    used, expiry = sum(size for _, size, _ in entries), time.time() - DAYS_KEPT * 86_400
    for last_use, size, name in sorted(entries):
        if last_use >= expiry and used <= max_bytes:
            break
        with suppress(OSError):  # Another process may be removing it, or another user own it.
            remove_path(folder / name)
            used -= size
    return used


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _configured_limit() -> float | None:
    if not (text := os.environ.get("UNITER_CACHE_GB")):
        return None
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise UniterError(f"UNITER_CACHE_GB is {text!r}. Give a number of gigabytes above 0.")
