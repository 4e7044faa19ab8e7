"""The example table: one Parquet file of texts, image keys, splits and a task's targets."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from uniter.config import Url, locate
from uniter.data.remote import local_copy
from uniter.errors import UniterError
from uniter.files import atomic, check_format_version, sha256

FORMAT_VERSION = 1
VECTOR_PREFIX = "vectors/"
FILE_NAME = "examples.parquet"
ROWS_PER_BATCH = 65_536

_VERSION_KEY = b"uniter_examples_version"
_COLUMNS = [
    pa.field("id", pa.string(), nullable=False),
    pa.field("text", pa.string(), nullable=False),
    pa.field("images", pa.list_(pa.string()), nullable=False),
    pa.field("split", pa.string(), nullable=False),
]
_SPLITS = {
    spelling: split
    for split, spellings in {
        "train": "train training trn",
        "val": "val dev valid validation validate development",
        "test": "test testing tst",
    }.items()
    for spelling in spellings.split()
}


@cache
def canonical_split(name: str) -> str:
    """Return train, val or test for a spelling of one, such as "Training set". Others stay."""
    return _SPLITS.get(re.sub(r"[\s_-]*(set|data|split)$", "", name.strip().lower()), name)


def examples_path(path: Path | Url) -> Path:
    """The table's file, given that file or its folder. For a URL, a local copy of the file."""
    if isinstance(path := locate(path), Url):
        url = path if path.name.endswith(".parquet") else path / FILE_NAME
        try:
            return local_copy(url)
        except FileNotFoundError:
            raise UniterError(
                f"There is no example table at {url}. Make one with `uniter import`, and copy it "
                "there."
            ) from None
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise UniterError(
            f"There is no example table at {path}. "
            f"Make one with `uniter import FORMAT SOURCE --out {path}`."
        )
    return file


def open_examples(path: Path | Url) -> pq.ParquetFile:
    """Open a table, and check every page of it, so that later reads cannot meet damage."""
    path = examples_path(path)
    try:
        file = pq.ParquetFile(path, page_checksum_verification=True)
        version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY)
        for group in range(file.num_row_groups):
            file.read_row_group(group, use_threads=False)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UniterError(
            f"{path} is cut off, damaged or not Parquet ({error}). "
            "Copy it again, or repeat `uniter import` with --overwrite."
        ) from error
    if version is None or not all(column.name in file.schema_arrow.names for column in _COLUMNS):
        raise UniterError(f"{path} is not an example table. Make one with `uniter import`.")
    check_format_version(path, int(version) if version.isdigit() else version, FORMAT_VERSION)
    return file


def write_examples(
    folder: Path,
    rows: Iterable[dict[str, Any]],
    targets: Mapping[str, pa.DataType] | None = None,
    overwrite: bool = False,
) -> dict[str, int]:
    """Stream rows into the table in `folder`, and return the number of examples in each split.

    Each row has an id, text, images, a split, and any of the `targets`. The table appears only
    once it is whole, and replaces a different one only with `overwrite`.
    """
    schema = examples_schema(targets)
    return write_batches(folder, to_batches(rows, schema), schema, overwrite)


def examples_schema(targets: Mapping[str, pa.DataType] | None = None) -> pa.Schema:
    return pa.schema([*_COLUMNS, *(targets or {}).items()], {_VERSION_KEY: str(FORMAT_VERSION)})


def to_batches(rows: Iterable[dict[str, Any]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    rows = (row | {"split": canonical_split(row["split"])} for row in rows)
    while chunk := list(islice(rows, ROWS_PER_BATCH)):
        if unknown := set().union(*chunk).difference(schema.names):
            raise UniterError(f"Give the type of the columns {sorted(unknown)} in `targets`.")
        yield pa.RecordBatch.from_pylist(chunk, schema)


def write_batches(
    folder: Path, batches: Iterable[pa.RecordBatch], schema: pa.Schema, overwrite: bool = False
) -> dict[str, int]:
    """`write_examples`, for rows that have been through `to_batches`."""
    path, counts = folder / FILE_NAME, Counter[str]()
    with atomic(path) as scratch:
        with pq.ParquetWriter(scratch, schema, write_page_checksum=True) as writer:
            for batch in filter(len, batches):
                writer.write_batch(batch)
                counts.update(batch["split"].to_pylist())
        if not counts:
            raise UniterError(f"There are no examples to write to {folder}. Check the source.")
        _check_unique_ids(scratch)
        if path.exists() and not overwrite and sha256(path) != sha256(scratch):
            raise UniterError(
                f"{path} already holds other examples. Choose another folder, or pass --overwrite."
            )
    return dict(counts)


def _check_unique_ids(path: Path) -> None:
    with pq.ParquetFile(path) as file:
        ids = file.read(["id"])["id"].sort()
    repeated = ids[1:].filter(pc.equal(ids[1:], ids[:-1]))
    if len(repeated):
        raise UniterError(
            f"Several examples have the id {repeated[0].as_py()!r}. Make the ids unique; import "
            "each source to its own folder; or pass `--column id=` to `uniter import`, which "
            "numbers the rows instead."
        )
