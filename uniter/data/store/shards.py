"""A store's shards, and their indexes joined into one table."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from uniter.config import Url
from uniter.data.cache import shared_table
from uniter.data.store.format import INDEX_SCHEMA, finished_shards, index_path
from uniter.errors import UniterError

LARGE = 64  # shards, from which ranks share one index
REMEDY = (
    "Copy it again; or delete it and its index, and repeat `uniter extract`, "
    "which adds only the missing images."
)


class DamagedShards(UniterError):
    """`problems` says what is wrong with each shard."""

    def __init__(self, problems: dict[Path | Url, str]) -> None:
        (shard, problem), *others = problems.items()
        more = f" {len(others):,} more are damaged too." if others else ""
        super().__init__(f"The shard {shard} {problem}. {REMEDY}{more}")
        self.problems = problems


class LocalShards:
    """
    Attributes:
        version: changes whenever a file does.
        index: `INDEX_SCHEMA`, and each image's `shard`.
    """

    def __init__(self, folder: Path, share: bool = True) -> None:
        self.paths = finished_shards(folder)
        self.version = [
            (str(shard.absolute()), _stamp(shard), _stamp(index_path(shard)))
            for shard in self.paths
        ]
        self.index = shared_table(
            "indexes", self.version, self._join, large=share and len(self.paths) >= LARGE
        )
        self._shard_of = self.index["shard"].to_numpy()
        self._maps: dict[int, pa.Buffer] = {}

    def buffers(
        self, rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> Iterable[tuple[pa.Buffer, int]]:
        """For these bytes of each row's shard, a buffer that holds them and where they start."""
        return zip(map(self._map, self._shard_of[rows].tolist()), starts.tolist(), strict=True)

    def _map(self, shard: int) -> pa.Buffer:
        if shard not in self._maps:
            # Arrow's map outlives its file descriptor, so thousands of shards can be open at once.
            with pa.memory_map(str(self.paths[shard])) as file:
                self._maps[shard] = file.read_buffer()
        return self._maps[shard]

    def _join(self) -> pa.Table:
        return join_indexes(
            (shard, index_path(shard), shard.stat().st_size if shard.is_file() else None)
            for shard in self.paths
        )


def join_indexes(shards: Iterable[tuple[Path | Url, Path | pa.Buffer, int | None]]) -> pa.Table:
    """Takes each shard, its index file, and its size or None. Checks all of them."""
    indexes, problems = [], {}
    for shard, source, size in shards:
        try:
            with pq.ParquetFile(source, page_checksum_verification=True) as file:
                index = file.read(use_threads=False)
        except (pa.ArrowInvalid, OSError) as error:
            problems[shard] = f"has an unreadable index ({error})"
            continue
        indexes.append(index)
        if size is None:
            problems[shard] = "is missing"
        elif size != (expected := int(index.schema.metadata[b"shard_bytes"])):
            state = "is cut off" if size < expected else "has been changed"
            problems[shard] = f"{state}: it has {size:,} bytes, not {expected:,}"
    if problems:
        raise DamagedShards(problems)
    shard_of = np.repeat(np.arange(len(indexes), dtype=np.int32), [len(i) for i in indexes])
    return pa.concat_tables([INDEX_SCHEMA.empty_table(), *indexes]).append_column(
        "shard", pa.array(shard_of)
    )


def _stamp(path: Path) -> tuple[int, int] | None:
    """Copying can keep the time of a file's last write, but not that of its last change."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_ctime_ns
