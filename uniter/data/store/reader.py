"""Reads the images of a feature store in any order, and verifies their checksums."""

from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
import pyarrow as pa

from uniter.config import Url, locate
from uniter.data.cache import entry_name
from uniter.data.image_keys import MATCHING_VERSION
from uniter.data.store.format import (
    DTYPES,
    PHOTO,
    UNKNOWN,
    Manifest,
    Regions,
    checksum,
    read_photos,
)
from uniter.data.store.shards import DamagedShards, LocalShards, RemoteShards
from uniter.errors import UniterError


class FeatureStore:
    """A feature store that is open for reading. An image's row is its place in `keys`.

    Shard sizes are checked on opening. An array's checksum is checked the first time it is read,
    or in a store that is given by URL, every time.

    Args:
        share: whether a large index goes to the cache, for other processes to map.

    Attributes:
        keys: [images], in their order on disk.
        counts: [images], how many regions each has.
        shard_numbers: [images], ascending.
        checksums: [images] for each array.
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
        self._columns = columns = self._shards.columns
        self.keys: pa.ChunkedArray = self._shards.index["key"]
        self.counts, self.shard_numbers = columns["count"], columns["shard"]
        self.checksums = {name: columns[f"{name}_checksum"] for name in self.manifest.shapes(0)}
        self._verified = {name: np.zeros(len(self), bool) for name in DTYPES}

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, row: int) -> Regions:
        rows = np.array([row])
        return Regions(
            **{name: self.views(name, rows)[0] for name in self.manifest.shapes(0)},
            width=int(self._columns["width"][row]),
            height=int(self._columns["height"][row]),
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
        """Return the array `name`, such as "features", of each image. They are read-only."""
        views, is_damaged = self.views_and_damage(name, rows)
        for row in np.asarray(rows)[is_damaged][:1].tolist():
            problem = f"has damaged {name} for the image {self.keys[row].as_py()!r}"
            raise DamagedShards({self.shard_of(row): problem})
        return views

    def views_and_damage(self, name: str, rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Return `views`, and [rows], true where a view does not match its checksum."""
        rows = np.array(rows, np.int64)
        rows[rows < 0] += len(self)
        views, is_damaged = self._read(name, rows)
        if isinstance(self._shards, LocalShards):
            self._verified[name][rows] = ~is_damaged
        elif is_damaged.any():  # The fault may lie with the transfer or the cache.
            self._shards.discard(rows[is_damaged])
            return self._read(name, rows)
        return views, is_damaged

    def shard_of(self, row: int) -> Path | Url:
        return self._shards.paths[self.shard_numbers[row]]

    @cached_property
    def sizes(self) -> np.ndarray:
        """Return [images, 2], the width and height in pixels, or 0 where unknown."""
        return np.stack([self._columns["width"], self._columns["height"]], axis=1)

    @cached_property
    def photos(self) -> np.ndarray:
        """Return each image's `PHOTO`. It is unknown for imported features, and behind a URL."""
        if isinstance(self._shards, RemoteShards):
            return np.zeros(len(self), PHOTO)
        return read_photos(self._shards.paths, self.shard_numbers)

    @cached_property
    def identities(self) -> np.ndarray:
        """Return [images], equal for copies: the photo's checksum, or else the features'."""
        photos = self.photos["checksum"]
        return np.where(photos == UNKNOWN, self.checksums["features"], photos)

    @cached_property
    def fingerprint(self) -> bytes:
        """Return a hash that changes whenever a feature or a box does."""
        return checksum(np.stack([self.checksums["features"], self.checksums["boxes"]])).to_bytes(8)

    def _read(self, name: str, rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        dtype, tail = np.dtype(DTYPES[name]), self.manifest.shapes(0)[name][1:]
        counts = self.counts[rows].astype(np.int64)
        sizes = counts * prod(tail) * dtype.itemsize
        buffers = self._shards.buffers(rows, self._columns[f"{name}_at"][rows], sizes)
        views = [
            np.ndarray((count, *tail), dtype, buffer, offset)
            for count, (buffer, offset) in zip(counts.tolist(), buffers, strict=True)
        ]
        is_damaged, expected = np.zeros(len(rows), bool), self.checksums[name]
        for i in np.flatnonzero(~self._verified[name][rows]).tolist():
            is_damaged[i] = checksum(views[i]) != expected[rows[i]]
        return views, is_damaged
