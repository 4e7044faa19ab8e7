"""Shards on an object store, fetched a few images at a time through the node's cache.

Training visits a lane's blocks of 32 images in random order. Fetching whole shards into a cache
smaller than the lane would therefore move about 30 times the bytes that are read.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from uniter.config import Url
from uniter.data import remote
from uniter.data.cache import entry_name, shared_table
from uniter.data.store.format import DTYPES, INDEX_SUFFIX, Manifest, checksum
from uniter.data.store.piece_cache import PieceCache
from uniter.data.store.shards import DamagedShards, join_indexes

logger = logging.getLogger(__name__)

PIECE = 8  # images: about 2 MB at the paper's sizes
CONNECTIONS = 16


class RemoteShards:
    """Has the attributes of `LocalShards`."""

    def __init__(self, folder: Url, manifest: Manifest) -> None:
        self._folder, self._manifest, self._cache = folder, manifest, PieceCache()
        self._listing = remote.list_folder(folder)
        indexes = [name for name in self._listing if name.endswith(INDEX_SUFFIX)]
        stems = [name.removesuffix(INDEX_SUFFIX) for name in indexes]
        self.paths = [folder / name for name in sorted(f"{stem}.tar" for stem in stems)]
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            files = sorted(indexes + [shard.name for shard in self.paths])
            self._versions = dict(zip(files, pool.map(self._describe, files), strict=True))
        self.version = str(folder), self._versions
        self.index = shared_table("indexes", self.version, self._join, large=True)
        columns = set(self.index.column_names) - {"key"}
        absent = tuple(DTYPES.keys() - manifest.shapes(0))
        self._columns = {n: self.index[n].to_numpy() for n in columns if not n.startswith(absent)}
        self._firsts = self._columns["shard"].searchsorted(np.arange(len(self.paths) + 1))
        self._has_warned = False

    def buffers(
        self, rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> Iterable[tuple[bytes, int]]:
        """Copies, so that the cache is free to drop the pieces that they came from."""
        firsts = self._piece_starts(rows)
        places = starts - self._columns["features_at"][firsts]
        wanted = list(zip(firsts.tolist(), places.tolist(), sizes.tolist(), strict=True))
        names = {first: self._name(first) for first in set(firsts.tolist())}
        found = [self._cache.read(names[first], at, size) for first, at, size in wanted]
        lacking: dict[int, list[int]] = {}
        for i, content in enumerate(found):
            if content is None or len(content) != sizes[i]:
                lacking.setdefault(wanted[i][0], []).append(i)

        def fill(first: int) -> None:
            piece = self._piece(first)
            for i in lacking[first]:
                _, at, size = wanted[i]
                found[i] = piece[at : at + size]

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(fill, lacking))
        return [(content or b"", 0) for content in found]

    def forget(self, row: int) -> None:
        """Drop the cached copy of this row, so that it is fetched again."""
        self._cache.discard(self._name(self._piece_starts(np.array(row)).item()))

    def _piece_starts(self, rows: np.ndarray) -> np.ndarray:
        """The first row of each one's piece, by which the piece goes."""
        return rows - (rows - self._firsts[self._columns["shard"][rows]]) % PIECE

    def _rows(self, first: int) -> slice:
        return slice(first, min(first + PIECE, self._firsts[self._columns["shard"][first] + 1]))

    def _name(self, first: int) -> str:
        """Names go by content, so a store that has been rewritten never meets its old pieces."""
        rows, names = self._rows(first), self._manifest.shapes(0)
        columns = [f"{name}_{part}" for name in names for part in ("at", "checksum")]
        return entry_name([checksum(self._columns[column][rows]) for column in columns])

    def _piece(self, first: int) -> bytes:
        """From the first image's features to the end of the last image's last array."""
        last = self._rows(first).stop - 1
        *_, (name, shape) = self._manifest.shapes(int(self._columns["count"][last])).items()
        start = int(self._columns["features_at"][first])
        size = np.prod(shape) * np.dtype(DTYPES[name]).itemsize
        end = int(self._columns[f"{name}_at"][last] + size)
        shard = self.paths[self._columns["shard"][first]]

        def fetch() -> bytes:
            return self._cache.fetch(self._name(first), lambda: self._download(shard, start, end))

        if len(piece := fetch()) != end - start:  # a crash of the node can leave a piece short
            self.forget(first)
            piece = fetch()
        return piece

    def _download(self, shard: Url, start: int, end: int) -> bytes:
        try:
            content = remote.read_bytes(shard, start, end)
        except FileNotFoundError:
            raise DamagedShards({shard: "is missing"}) from None
        if len(content) == self._versions[shard.name]["size"]:
            if not self._has_warned:
                logger.warning("%s ignores range requests, so reading it is slow", self._folder)
            self._has_warned = True
            content = content[start:end]
        if len(content) != end - start:
            raise DamagedShards({shard: "is cut off"})
        return content

    def _describe(self, name: str) -> dict[str, Any]:
        version = self._listing.get(name, {})
        if version and not version.get("size"):
            with suppress(FileNotFoundError):
                return remote.describe_file(self._folder / name)
        return version

    def _join(self) -> pa.Table:
        def fetch(shard: Url) -> tuple[Url, pa.Buffer, int | None]:
            index = self._folder / (shard.name.removesuffix(".tar") + INDEX_SUFFIX)
            size = self._versions[shard.name].get("size")
            return shard, pa.py_buffer(remote.read_bytes(index)), size

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return join_indexes(pool.map(fetch, self.paths))
