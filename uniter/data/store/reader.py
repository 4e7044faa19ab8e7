"""Random access to a feature store, through its index and memory maps."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from uniter.data.store.format import (
    DTYPES,
    INDEX_SCHEMA,
    Manifest,
    Regions,
    checksum,
    finished_shards,
    index_path,
)
from uniter.errors import UniterError


class FeatureStore:
    """Images are addressed by row: their place in `keys`, which is their order on disk.

    Shard sizes are checked on opening, and each array's checksum the first time it is read.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.manifest = Manifest.read(self.folder)
        self._shards = finished_shards(self.folder)
        indexes = [_read_index(shard) for shard in self._shards]
        self._index = pa.concat_tables([INDEX_SCHEMA.empty_table(), *indexes])
        self.keys: pa.ChunkedArray = self._index["key"]
        self.counts: np.ndarray = self._index["count"].to_numpy()
        self._shard_of = np.repeat(np.arange(len(indexes)), [len(index) for index in indexes])
        self._verified = {name: np.zeros(len(self), bool) for name in DTYPES}
        self._maps: dict[int, pa.Buffer] = {}

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, row: int) -> Regions:
        rows = np.array([row])
        return Regions(
            **{name: self.views(name, rows)[0] for name in self.manifest.shapes(0)},
            width=self._index["width"][row].as_py(),
            height=self._index["height"][row].as_py(),
        )

    def views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        """The array `name` (such as "features") of each image, read-only and not copied."""
        dtype, tail = np.dtype(DTYPES[name]), self.manifest.shapes(0)[name][1:]
        places = (self.counts[rows], self._shard_of[rows], self._offsets[name][rows])
        views = [
            np.ndarray((count, *tail), dtype, self._map(shard), offset)
            for count, shard, offset in zip(*(place.tolist() for place in places), strict=True)
        ]
        for i in np.flatnonzero(~self._verified[name][rows]):
            self._verify(name, int(rows[i]), views[i])
        return views

    @cached_property
    def sizes(self) -> np.ndarray:
        """[images, 2]: width and height in pixels, 0 where unknown."""
        return np.stack([self._index[side].to_numpy() for side in ("width", "height")], axis=1)

    @cached_property
    def fingerprint(self) -> bytes:
        """Changes whenever a feature or a box does."""
        sums = [self._index[f"{name}_checksum"].to_numpy() for name in ("features", "boxes")]
        return checksum(np.stack(sums)).to_bytes(8)

    @cached_property
    def _offsets(self) -> dict[str, np.ndarray]:
        return {name: self._index[f"{name}_at"].to_numpy() for name in self.manifest.shapes(0)}

    def _map(self, shard: int) -> pa.Buffer:
        if shard not in self._maps:
            # Arrow's map outlives its file descriptor, so thousands of shards can be open at once.
            with pa.memory_map(str(self._shards[shard])) as file:
                self._maps[shard] = file.read_buffer()
        return self._maps[shard]

    def _verify(self, name: str, row: int, values: np.ndarray) -> None:
        if checksum(values) != self._index[f"{name}_checksum"][row].as_py():
            shard = self._shards[self._shard_of[row]]
            raise _damaged(shard, f"has damaged {name} for the image {self.keys[row].as_py()!r}")
        self._verified[name][row] = True


def _read_index(shard: Path) -> pa.Table:
    try:
        with pq.ParquetFile(index_path(shard), page_checksum_verification=True) as file:
            index = file.read(use_threads=False)
    except (pa.ArrowInvalid, OSError) as error:
        raise _damaged(shard, f"has an unreadable index ({error})") from error
    if not shard.is_file():
        raise _damaged(shard, "is missing")
    size, expected = shard.stat().st_size, int(index.schema.metadata[b"shard_bytes"])
    if size != expected:
        state = "is cut off" if size < expected else "has been changed"
        raise _damaged(shard, f"{state}: it has {size:,} bytes, not {expected:,}")
    return index


def _damaged(shard: Path, problem: str) -> UniterError:
    return UniterError(
        f"The shard {shard} {problem}. Copy it again; or delete it and {index_path(shard).name}, "
        "and repeat `uniter extract`, which adds only the missing images."
    )
