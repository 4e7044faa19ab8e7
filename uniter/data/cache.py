"""What one process works out or fetches, kept on disk for the others and for later runs."""

import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock
from huggingface_hub import cached_assets_path

from uniter.files import atomic

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # part of every entry's name
LARGE = 100_000  # rows, below which working a table out again is as quick as caching it
DAYS_KEPT = 30


def cache_folder(kind: str) -> Path:
    return cached_assets_path("uniter", kind, assets_dir=os.environ.get("UNITER_CACHE") or None)


def entry_name(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr((FORMAT_VERSION, facts)).encode())


def cached_file(kind: str, facts: object, name: str, write: Callable[[Path], None]) -> Path:
    """The file that `write` makes, once for all processes with the same `facts`.

    A file that no longer has its checksum is made again.
    """
    entry = cache_folder(kind) / entry_name(facts)
    lock = FileLock(entry.with_suffix(".lock"))
    # Ranks check side by side, and take turns only when there is something to make.
    if not _is_whole(entry / name):
        with lock:
            if not _is_whole(entry / name):
                _make(entry, name, write)
    entry.touch()
    return entry / name


def shared_table(kind: str, facts: object, build: Callable[[], pa.Table], large: bool) -> pa.Table:
    """`build()` in one chunk. A large one is memory-mapped, so a node's ranks share one copy."""
    if not large:
        return build().combine_chunks()

    def write(path: Path) -> None:
        table = build().combine_chunks()
        with pa.ipc.new_file(str(path), table.schema) as file:
            file.write_table(table)

    path = cached_file(kind, facts, "table.arrow", write)
    pa.default_memory_pool().release_unused()
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def shared_arrays(
    kind: str, facts: object, build: Callable[[], dict[str, np.ndarray]], large: bool
) -> dict[str, np.ndarray]:
    """`shared_table` for arrays [n, k] with one n."""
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


def _make(entry: Path, name: str, write: Callable[[Path], None]) -> None:
    if entry.exists():
        logger.warning("The cache %s is damaged, and is made again", entry)
        shutil.rmtree(entry)
    _drop_unused(entry)
    with atomic(entry) as scratch:
        scratch.mkdir()
        write(scratch / name)
        (scratch / "checksum").write_bytes(_checksum(scratch / name))


def _drop_unused(entry: Path) -> None:
    """Old entries, and what a killed process left of this one."""
    oldest = time.time() - DAYS_KEPT * 86_400
    for other in entry.parent.iterdir():
        try:
            if other.name.startswith(f".{entry.name}") or other.stat().st_mtime < oldest:
                shutil.rmtree(other, ignore_errors=True)
        except FileNotFoundError:
            continue


def _is_whole(path: Path) -> bool:
    try:
        return path.with_name("checksum").read_bytes() == _checksum(path)
    except FileNotFoundError:
        return False


def _checksum(path: Path) -> bytes:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.digest()
