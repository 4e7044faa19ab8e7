"""Which photo each image of a store was extracted from.

This lies beside a shard's index and not in it, because training has no use for it.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from uniter.files import atomic

logger = logging.getLogger(__name__)

UNKNOWN = 0
PHOTO = np.dtype([("checksum", "<u8"), ("stamp", "<u8")])


def file_stamp(name: bytes, status: os.stat_result) -> int:
    """Return a hash that changes whenever the file does, without reading it."""
    # An editor can restore the time of a file's last write, but not that of its last change.
    facts = name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return xxhash.xxh3_64_intdigest(b"%b %d %d %d %d" % facts)


def photos_path(shard: Path) -> Path:
    return shard.with_suffix(".photos.parquet")


def write_photos(shard: Path, photos: np.ndarray) -> None:
    """Write a `PHOTO` for each image of the shard, unless none is known."""
    if (photos["checksum"] == UNKNOWN).all():
        photos_path(shard).unlink(missing_ok=True)  # of a deleted shard that had this number
        return
    table = pa.table({name: photos[name] for name in PHOTO.names or ()})
    with atomic(photos_path(shard)) as scratch:
        pq.write_table(table, scratch, use_dictionary=False, write_page_checksum=True)


def read_photos(shards: Sequence[Path], shard_of: np.ndarray) -> np.ndarray:
    """Return a `PHOTO` for each image. `shard_of` [images] is the number of each one's shard."""
    photos = np.zeros(len(shard_of), PHOTO)
    starts = shard_of.searchsorted(np.arange(len(shards) + 1))
    for path, start, end in zip(map(photos_path, shards), starts, starts[1:], strict=False):
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                table = file.read(use_threads=False)
            for name in table.column_names:
                photos[name][start:end] = table[name].to_numpy()
        except FileNotFoundError:
            continue
        except (ValueError, OSError):
            logger.warning("%s is damaged, so its photos are known only by their features.", path)
    return photos
