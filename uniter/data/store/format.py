"""The files of a feature store: its manifest, and for each shard an index and a list of photos.

docs/formats.md describes them for users.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from uniter.config import Url, locate
from uniter.data.remote import local_copy
from uniter.errors import UniterError
from uniter.files import atomic, check_format_version, read_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
INDEX_SUFFIX = ".index.parquet"
MAX_REGIONS = 1024

DTYPES = {"features": "<f2", "boxes": "<f4", "confidences": "<f2", "soft_labels": "<f2"}

# One row per image. `X_at` is where the values of array X start in the shard, in bytes.
INDEX_SCHEMA = pa.schema(
    [("key", pa.string()), ("count", pa.int32()), ("width", pa.int32()), ("height", pa.int32())]
    + [(f"{name}_at", pa.int64()) for name in DTYPES]
    + [(f"{name}_checksum", pa.uint64()) for name in DTYPES]
)

# The photo that an image was extracted from. Training has no use for it, so it is not in the index.
PHOTO = np.dtype([("checksum", "<u8"), ("stamp", "<u8")])
UNKNOWN = 0


@dataclass(frozen=True)
class Regions:
    """The n regions of one image.

    Attributes:
        features: [n, feature_size].
        boxes: [n, 4], as x1, y1, x2, y2 divided by the image's width and height.
        confidences: [n].
        soft_labels: [n, num_classes], with the background in column 0, or None.
        width, height: of the image, in pixels; 0 when unknown.
    """

    features: np.ndarray
    boxes: np.ndarray
    confidences: np.ndarray
    soft_labels: np.ndarray | None = None
    width: int = 0
    height: int = 0


class Manifest(BaseModel):
    """The properties that all images of a store share.

    Attributes:
        detector: whatever decides the meaning of a feature, such as network and weights. A model
            only accepts features whose `detector` equals the one it was trained on.
        settings: whatever decides which regions are kept.
        num_classes: soft-label columns, background included; 0 without soft labels.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: int = FORMAT_VERSION
    detector: dict[str, JsonValue]
    settings: dict[str, JsonValue] = {}
    feature_size: int
    num_classes: int

    @classmethod
    def read(cls, folder: Path | Url) -> Self:
        path = locate(folder) / MANIFEST
        try:
            fields = read_json(local_copy(path) if isinstance(path, Url) else path)
        except (FileNotFoundError, NotADirectoryError):
            out = "FOLDER" if isinstance(path, Url) else folder
            raise UniterError(
                f"{locate(folder)} is not a feature store: it has no {MANIFEST}. "
                f"Make one with `uniter extract IMAGES --out {out}`."
            ) from None
        if isinstance(fields, dict):
            check_format_version(str(path), fields.get("format_version"), FORMAT_VERSION)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise UniterError(f"{path} is damaged. Restore it from a copy.") from error

    def shapes(self, count: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array stored for an image of `count` regions."""
        shapes = {
            "features": (count, self.feature_size),
            "boxes": (count, 4),
            "confidences": (count,),
        }
        return shapes | ({"soft_labels": (count, self.num_classes)} if self.num_classes else {})


def checksum(values: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(values.data)


def read_parquet(source: Path | pa.Buffer) -> pa.Table:
    with pq.ParquetFile(source, page_checksum_verification=True) as file:
        return file.read(use_threads=False)


def index_path(shard: Path) -> Path:
    return shard.with_suffix(INDEX_SUFFIX)


def finished_shards(folder: Path) -> list[Path]:
    """Return the shards that have an index, which is written last."""
    return sorted(
        index.with_name(index.name.removesuffix(INDEX_SUFFIX) + ".tar")
        for index in folder.glob(f"*{INDEX_SUFFIX}")
    )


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
            table = read_parquet(path)
            for name in table.column_names:
                photos[name][start:end] = table[name].to_numpy()
        except FileNotFoundError:
            continue
        except (ValueError, OSError):
            logger.warning("%s is damaged, so its photos are known only by their features.", path)
    return photos
