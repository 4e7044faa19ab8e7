"""Finds a store's shards, on a disk or behind a URL, joins their indexes and reads their bytes."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from uniter.config import Url
from uniter.data import remote
from uniter.data.cache import PieceCache, entry_name, map_file, shared_table
from uniter.data.store.format import (
    DTYPES,
    INDEX_SCHEMA,
    INDEX_SUFFIX,
    Manifest,
    checksum,
    finished_shards,
    index_path,
    read_parquet,
)
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

LARGE = 64  # shards, from which ranks share one index
IMAGES_PER_PIECE = 8  # about 2 MB at the paper's sizes
CONNECTIONS = 16
REMEDY = (
    "Copy it again; or delete it and its index, and repeat `uniter extract`, "
    "which adds only the missing images."
)


class DamagedShards(UniterError):
    """Some shards cannot be read. `problems` says what is wrong with each."""

    def __init__(self, problems: dict[Path | Url, str]) -> None:
        (shard, problem), *others = problems.items()
        more = f" {len(others):,} more are damaged too." if others else ""
        super().__init__(f"The shard {shard} {problem}. {REMEDY}{more}")
        self.problems = problems


class Shards[Place: (Path, Url)](ABC):
    """The shards of one store. Opening them checks each one's size against its index.

    Attributes:
        version: changes whenever a file does.
        index: has the columns of `INDEX_SCHEMA`, and the number of each image's `shard`.
        columns: the index's numeric columns, except those of arrays that the store lacks.
    """

    def __init__(self, paths: Sequence[Place], version: object, share: bool) -> None:
        self.paths: Sequence[Place] = paths
        self.version = version
        self.index = shared_table("indexes", version, self._join_indexes, large=share)
        names = [name for name in self.index.column_names[1:] if not self.index[name].null_count]
        self.columns = {name: self.index[name].to_numpy() for name in names}

    @abstractmethod
    def buffers(
        self, rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> Iterable[tuple[Any, int]]:
        """For a range of bytes in each row's shard, return a buffer and where it lies in that."""

    @abstractmethod
    def _index_files(self) -> Iterable[tuple[Path | pa.Buffer, int | None]]:
        """Yield each shard's index, and the shard's size or None if it is missing."""

    def _join_indexes(self) -> pa.Table:
        indexes: list[pa.Table] = []
        problems: dict[Path | Url, str] = {}
        for shard, (file, size) in zip(self.paths, self._index_files(), strict=True):
            try:
                indexes.append(index := read_parquet(file))
            except (pa.ArrowInvalid, OSError) as error:
                problems[shard] = f"has an unreadable index ({error})"
                continue
            if size is None:
                problems[shard] = "is missing"
            elif size != (expected := int(index.schema.metadata[b"shard_bytes"])):
                state = "is cut off" if size < expected else "has been changed"
                problems[shard] = f"{state}: it has {size:,} bytes, not {expected:,}"
        if problems:
            raise DamagedShards(problems)
        numbers = np.repeat(np.arange(len(indexes), dtype=np.int32), list(map(len, indexes)))
        joined = pa.concat_tables([INDEX_SCHEMA.empty_table(), *indexes])
        return joined.append_column("shard", pa.array(numbers))


class LocalShards(Shards[Path]):
    """Shards on a disk, which are mapped into memory when they are first read."""

    def __init__(self, folder: Path, share: bool) -> None:
        paths = finished_shards(folder)
        version = [(str(path.absolute()), _stamp(path), _stamp(index_path(path))) for path in paths]
        super().__init__(paths, version, share and len(paths) >= LARGE)
        self._maps: dict[int, pa.Buffer] = {}

    def buffers(
        self, rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> Iterable[tuple[pa.Buffer, int]]:
        numbers = self.columns["shard"][rows].tolist()
        for number in set(numbers).difference(self._maps):
            self._maps[number] = map_file(self.paths[number])
        return zip(map(self._maps.__getitem__, numbers), starts.tolist(), strict=True)

    def _index_files(self) -> Iterable[tuple[Path, int | None]]:
        for shard in self.paths:
            yield index_path(shard), shard.stat().st_size if shard.is_file() else None


class RemoteShards(Shards[Url]):
    """Shards behind a URL, which are fetched through the cache in pieces of a few images.

    Training visits blocks of 32 images in random order. Fetching whole shards into a cache too
    small for them all would therefore move about 30 times the bytes that are read.
    """

    def __init__(self, folder: Url, manifest: Manifest) -> None:
        self._folder, self._manifest, self._cache = folder, manifest, PieceCache()
        self._ignores_ranges = False
        listing = remote.list_folder(folder)

        def version(name: str) -> dict[str, Any]:
            if listing.get(name) and not listing[name].get("size"):
                with suppress(FileNotFoundError):
                    return remote.file_version(folder / name)
            return listing.get(name, {})

        indexes = sorted(name for name in listing if name.endswith(INDEX_SUFFIX))
        shards = sorted(name.removesuffix(INDEX_SUFFIX) + ".tar" for name in indexes)
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            names = shards + indexes
            self._versions = dict(zip(names, pool.map(version, names), strict=True))
        paths = [folder / name for name in shards]
        super().__init__(paths, (str(folder), self._versions), share=True)
        self._shard_starts = self.columns["shard"].searchsorted(np.arange(len(paths) + 1))

    def buffers(
        self, rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> Iterable[tuple[bytes | None, int]]:
        # These are copies, so the cache is free to evict the pieces that they came from.
        pieces = self._pieces(rows)
        offsets = starts - self.columns["features_at"][pieces]
        names = {piece: self._name(piece) for piece in set(pieces.tolist())}
        contents, missing = list[bytes | None](), defaultdict(list)
        for i, (piece, offset, size) in enumerate(np.c_[pieces, offsets, sizes].tolist()):
            contents.append(self._cache.read(names[piece], offset, size))
            if contents[i] is None:
                missing[piece].append((i, slice(offset, offset + size)))

        def fill(piece: int) -> None:
            content = self._fetch(piece)
            for i, part in missing[piece]:
                contents[i] = content[part]

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(fill, missing))
        return [(content, 0) for content in contents]

    def discard(self, rows: np.ndarray) -> None:
        """Drop the cached copies of these rows, so that they are fetched again."""
        for piece in self._pieces(rows).tolist():
            self._cache.discard(self._name(piece))

    def _pieces(self, rows: np.ndarray) -> np.ndarray:
        """Return the piece that holds each row. A piece is identified by its first row."""
        return rows - (rows - self._shard_starts[self.columns["shard"][rows]]) % IMAGES_PER_PIECE

    def _rows(self, piece: int) -> slice:
        shard_end = self._shard_starts[self.columns["shard"][piece] + 1]
        return slice(piece, min(piece + IMAGES_PER_PIECE, shard_end))

    def _name(self, piece: int) -> str:
        """Name a piece by its content, so that a rewritten store never meets its old pieces."""
        rows, arrays = self._rows(piece), self._manifest.shapes(0)
        names = [f"{array}_{part}" for array in arrays for part in ("at", "checksum")]
        return entry_name([checksum(self.columns[name][rows]) for name in names])

    def _fetch(self, piece: int) -> bytes:
        """Return the bytes from the first image's features to the end of the last image."""
        last = self._rows(piece).stop - 1
        *_, (array, shape) = self._manifest.shapes(int(self.columns["count"][last])).items()
        start = int(self.columns["features_at"][piece])
        size = prod(shape) * np.dtype(DTYPES[array]).itemsize
        end = int(self.columns[f"{array}_at"][last]) + size
        shard, name = self.paths[self.columns["shard"][piece]], self._name(piece)
        return self._cache.fetch(name, end - start, lambda: self._download(shard, start, end))

    def _download(self, shard: Url, start: int, end: int) -> bytes:
        try:
            content = remote.read_bytes(shard, *(() if self._ignores_ranges else (start, end)))
        except FileNotFoundError:
            raise DamagedShards({shard: "is missing"}) from None
        if len(content) == self._versions[shard.name]["size"]:
            if not self._ignores_ranges:
                logger.warning("%s ignores range requests, so reading it is slow", self._folder)
            self._ignores_ranges = True
            content = content[start:end]
        if len(content) != end - start:
            raise DamagedShards({shard: "is cut off"})
        return content

    def _index_files(self) -> Iterable[tuple[pa.Buffer, int | None]]:
        def download(shard: Url) -> tuple[pa.Buffer, int | None]:
            index = self._folder / (shard.name.removesuffix(".tar") + INDEX_SUFFIX)
            return pa.py_buffer(remote.read_bytes(index)), self._versions[shard.name].get("size")

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            yield from pool.map(download, self.paths)


def _stamp(path: Path) -> tuple[int, int] | None:
    # Copying can keep the time of a file's last write, but not that of its last change.
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_ctime_ns
    return None
