"""Appends images to a feature store, one whole shard at a time."""

import io
import json
import tarfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from uniter.config import Url, locate
from uniter.data.store.format import (
    DTYPES,
    INDEX_SCHEMA,
    MANIFEST,
    MAX_REGIONS,
    PHOTO,
    UNKNOWN,
    Manifest,
    Regions,
    checksum,
    index_path,
    photos_path,
    write_photos,
)
from uniter.data.store.reader import FeatureStore
from uniter.data.store.shards import LocalShards
from uniter.errors import UniterError
from uniter.files import atomic, remove_leftovers, write_json

IMAGES_PER_SHARD = 1000


class _Image(NamedTuple):
    description: dict[str, Any]
    arrays: dict[str, np.ndarray]
    photo: tuple[int, int]


class StoreWriter:
    """A context manager that creates or extends a store.

    Images wait in memory until they fill a shard or the block ends, however it ends. A killed
    process loses only those. Processes may write side by side if each has its own `part`.

    Attributes:
        keys: the images stored so far, by earlier runs too.
    """

    def __init__(
        self,
        folder: Path | str,
        manifest: Manifest,
        part: int = 0,
        images_per_shard: int = IMAGES_PER_SHARD,
    ) -> None:
        if isinstance(url := locate(folder), Url):
            raise UniterError(f"{url} is a URL. Write the store to a folder, then copy that there.")
        self.folder, self.manifest = Path(folder), manifest
        self.keys: set[str] = set()
        self._prefix, self._images_per_shard = f"{part:04d}-", images_per_shard
        self._waiting: list[_Image] = []
        self._lock = FileLock(self.folder / f".{self._prefix}lock", blocking=False)

    def __enter__(self) -> Self:
        if not (self.folder / MANIFEST).exists():
            write_json(self.folder / MANIFEST, self.manifest.model_dump())
        try:
            self._lock.acquire()
        except Timeout as error:
            raise UniterError(
                f"Another process is writing the same part of {self.folder}. "
                "Wait for it, or give each process its own part."
            ) from error
        try:
            self._resume()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._write_shard()
        finally:
            self._lock.release()

    def add(self, key: str, regions: Regions, photo: tuple[int, int] = (UNKNOWN, UNKNOWN)) -> None:
        """Add an image. `photo` is the checksum and the stamp of the file that it came from."""
        if key in self.keys:
            raise UniterError(f"Two images have the key {key!r}. Rename one of them.")
        self._queue(key, regions, photo)
        self.keys.add(key)
        if len(self._waiting) >= self._images_per_shard:
            self._write_shard()

    def remove(self, keys: Collection[str]) -> None:
        """Remove images by rewriting their shards. No other process may be writing."""
        self._write_shard()
        store = FeatureStore(self.folder, share=False)
        is_removed = np.asarray(pc.is_in(store.keys, pa.array(keys, pa.string())))
        for number in np.unique(store.shard_numbers[is_removed]):
            rows = np.arange(*store.shard_numbers.searchsorted([number, number + 1]))
            kept = [(row, store[row]) for row in rows[~is_removed[rows]].tolist()]
            for row, regions in kept:
                self._queue(store.keys[row].as_py(), regions, store.photos[row].item())
            self._write_shard()
            shard = self.folder / store.shard_of(rows[0]).name
            for path in index_path(shard), photos_path(shard), shard:
                path.unlink(missing_ok=True)
        self.keys.difference_update(keys)

    def _resume(self) -> None:
        for field, stored in Manifest.read(self.folder):
            if stored != (wanted := getattr(self.manifest, field)):
                raise UniterError(
                    f"{self.folder} holds features with {field} {stored}, not {wanted}. "
                    "Use the same options as before, or another output folder."
                )
        shards = LocalShards(self.folder, share=False)
        self.keys = set(shards.index["key"].to_pylist())
        stems = [shard.stem for shard in shards.paths if shard.name.startswith(self._prefix)]
        self._next_shard = max((int(s.removeprefix(self._prefix)) + 1 for s in stems), default=0)
        remove_leftovers(self.folder, f"{self._prefix}*")

    def _queue(self, key: str, regions: Regions, photo: tuple[int, int]) -> None:
        """Check an image, and keep a copy of it for the next shard."""
        count = len(regions.features)
        if not 1 <= count <= MAX_REGIONS:
            raise UniterError(f"The image {key!r} has {count} regions; give 1 to {MAX_REGIONS}.")
        arrays = {}
        for name, shape in self.manifest.shapes(count).items():
            values = getattr(regions, name)
            if np.shape(values) != shape:
                raise UniterError(
                    f"The image {key!r} has {name} of shape {np.shape(values)}, but {self.folder} "
                    f"needs {shape}. Features from another detector go in another store."
                )
            with np.errstate(over="ignore"):
                arrays[name] = np.array(values, DTYPES[name], order="C")
            if not np.isfinite(arrays[name]).all():
                raise UniterError(
                    f"The image {key!r} has {name} that are NaN or too large for "
                    f"{arrays[name].dtype}. Check the detector's weights and preprocessing."
                )
        description = {"key": key, "width": regions.width, "height": regions.height}
        self._waiting.append(_Image(description, arrays, photo))

    def _write_shard(self) -> None:
        if not self._waiting:
            return
        shard = self.folder / f"{self._prefix}{self._next_shard:06d}.tar"
        with atomic(shard) as scratch, tarfile.open(scratch, "w") as tar:
            # Samples are numbered, because WebDataset splits names at their first dot.
            rows = [
                _write_sample(tar, f"{shard.stem}-{number:06d}", image)
                for number, image in enumerate(self._waiting)
            ]
        write_photos(shard, np.array([image.photo for image in self._waiting], PHOTO))
        schema = INDEX_SCHEMA.with_metadata({"shard_bytes": str(shard.stat().st_size)})
        with atomic(index_path(shard)) as scratch:
            pq.write_table(pa.Table.from_pylist(rows, schema), scratch, write_page_checksum=True)
        self._waiting = []
        self._next_shard += 1


def _write_sample(tar: tarfile.TarFile, sample: str, image: _Image) -> dict[str, Any]:
    """Append one image's members, and return its row of the index."""
    _write_member(tar, f"{sample}.json", json.dumps(image.description).encode())
    row = image.description | {"count": len(image.arrays["features"])}
    for name, values in image.arrays.items():
        npy = io.BytesIO()
        np.save(npy, values)
        end = _write_member(tar, f"{sample}.{name}.npy", npy.getvalue())
        row |= {f"{name}_at": end - values.nbytes, f"{name}_checksum": checksum(values)}
    return row


def _write_member(tar: tarfile.TarFile, name: str, content: bytes) -> int:
    """Append a file to the shard, and return the offset at which its content ends."""
    member = tarfile.TarInfo(name)
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))
    return tar.offset - (-len(content) % tarfile.BLOCKSIZE)
