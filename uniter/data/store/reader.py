"""Random access to a feature store, through its index."""

from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
import pyarrow as pa

from uniter.config import Url, locate
from uniter.data.cache import entry_name
from uniter.data.image_keys import MATCHING_VERSION
from uniter.data.store.format import DTYPES, Manifest, Regions, checksum
from uniter.data.store.photos import PHOTO, UNKNOWN, read_photos
from uniter.data.store.remote_shards import RemoteShards
from uniter.data.store.shards import DamagedShards, LocalShards
from uniter.errors import UniterError


class FeatureStore:
    """Images are addressed by row: their place in `keys`, which is their order on disk.

    Shard sizes are checked on opening. An array's checksum is checked the first time it is read,
    or in a store that is given by URL, every time.

    Args:
        share: whether a large index goes to the cache, for other processes to map.

    Attributes:
        version: changes whenever one of the store's files does, or the way that names find keys.
    """

    def __init__(self, folder: Path | Url | str, share: bool = True) -> None:
        self.folder = locate(folder)
        self.manifest = Manifest.read(self.folder)
        self._shards = (
            RemoteShards(self.folder, self.manifest)
            if isinstance(self.folder, Url)
            else LocalShards(self.folder, share)
        )
        self.version = entry_name(self._shards.version, MATCHING_VERSION)
        self._index = self._shards.index
        self.keys: pa.ChunkedArray = self._index["key"]
        self.counts: np.ndarray = self._index["count"].to_numpy()
        self._verified = {name: np.zeros(len(self), bool) for name in DTYPES}

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, row: int) -> Regions:
        rows = np.array([row])
        return Regions(
            **{name: self.views(name, rows)[0] for name in self.manifest.shapes(0)},
            width=self._index["width"][row].as_py(),
            height=self._index["height"][row].as_py(),
        )

    def finite_regions(self, row: int) -> Regions:
        """Return an image's regions for scoring, where a NaN would give an arbitrary answer."""
        regions = self[row]
        if not (np.isfinite(regions.features).all() and np.isfinite(regions.boxes).all()):
            raise UniterError(
                f"The image {self.keys[row].as_py()!r} in {self.folder} has values that are NaN "
                "or infinite. Extract or import it into a new store."
            )
        return regions

    def views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        """The array `name` (such as "features") of each image, read-only."""
        views, is_damaged = self.views_and_damage(name, rows)
        for row in np.asarray(rows)[is_damaged][:1].tolist():
            problem = f"has damaged {name} for the image {self.keys[row].as_py()!r}"
            raise DamagedShards({self.shard_of(row): problem})
        return views

    def views_and_damage(self, name: str, rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """`views`, and [rows], true where one does not have its checksum."""
        rows = np.array(rows, np.int64)
        rows[rows < 0] += len(self)
        views, is_damaged = self._read(name, rows), np.zeros(len(rows), bool)
        expected = self.checksums[name]
        for i in np.flatnonzero(~self._verified[name][rows]).tolist():
            is_damaged[i] = checksum(views[i]) != expected[rows[i]]
        if isinstance(self._shards, LocalShards):
            self._verified[name][rows] = ~is_damaged
            return views, is_damaged
        # The fault may lie with the transfer or the cache.
        for i in np.flatnonzero(is_damaged).tolist():
            self._shards.forget(rows[i])
            [views[i]] = self._read(name, rows[i : i + 1])
            is_damaged[i] = checksum(views[i]) != expected[rows[i]]
        return views, is_damaged

    def shard_of(self, row: int) -> Path | Url:
        return self._shards.paths[self._index["shard"][row].as_py()]

    @cached_property
    def sizes(self) -> np.ndarray:
        """[images, 2]: width and height in pixels, 0 where unknown."""
        return np.stack([self._index[side].to_numpy() for side in ("width", "height")], axis=1)

    @cached_property
    def checksums(self) -> dict[str, np.ndarray]:
        """[images] for each array."""
        return self._columns("checksum")

    @cached_property
    def photos(self) -> np.ndarray:
        """[images] of `PHOTO`. Imported features have none, and none is fetched by URL."""
        if isinstance(self._shards, RemoteShards):
            return np.zeros(len(self), PHOTO)
        return read_photos(self._shards.paths, self.shard_numbers)

    @cached_property
    def identities(self) -> np.ndarray:
        """[images], equal for copies: the photo's checksum, or if unknown that of the features."""
        photos = self.photos["checksum"]
        return np.where(photos == UNKNOWN, self.checksums["features"], photos)

    @cached_property
    def shard_numbers(self) -> np.ndarray:
        """[images], ascending."""
        return self._index["shard"].to_numpy()

    @cached_property
    def fingerprint(self) -> bytes:
        """Changes whenever a feature or a box does."""
        sums = [self.checksums[name] for name in ("features", "boxes")]
        return checksum(np.stack(sums)).to_bytes(8)

    @cached_property
    def _offsets(self) -> dict[str, np.ndarray]:
        return self._columns("at")

    def _columns(self, kind: str) -> dict[str, np.ndarray]:
        return {name: self._index[f"{name}_{kind}"].to_numpy() for name in self.manifest.shapes(0)}

    def _read(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        dtype, tail = np.dtype(DTYPES[name]), self.manifest.shapes(0)[name][1:]
        counts = self.counts[rows].astype(np.int64)
        sizes = counts * prod(tail) * dtype.itemsize
        buffers = self._shards.buffers(rows, self._offsets[name][rows], sizes)
        return [
            np.ndarray((count, *tail), dtype, buffer, offset)
            for count, (buffer, offset) in zip(counts.tolist(), buffers, strict=True)
        ]
