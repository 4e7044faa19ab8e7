"""Writes and reads the example table: a Parquet file of texts, images, splits and targets."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from uniter.config import Url, locate
from uniter.data.cache import shared_table
from uniter.data.remote import local_copy
from uniter.errors import UniterError
from uniter.files import atomic, check_format_version, sha256

FORMAT_VERSION = 1
VECTOR_PREFIX = "vectors/"
FILE_NAME = "examples.parquet"
ROWS_PER_BATCH = 65_536
LARGE = 4_000_000  # bytes of a table, from which ranks share one check of its pages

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
    """Return a table's file, from that file or its folder. For a URL, return a local copy."""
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
    for chunk in map(list, batched(rows, ROWS_PER_BATCH)):
        if unknown := set().union(*chunk).difference(schema.names):
            raise UniterError(f"Give the type of the columns {sorted(unknown)} in `targets`.")
        yield pa.RecordBatch.from_pylist(chunk, schema)


def write_batches(
    folder: Path, batches: Iterable[pa.RecordBatch], schema: pa.Schema, overwrite: bool = False
) -> dict[str, int]:
    """Do what `write_examples` does, for rows that have been through `to_batches`."""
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


class BadExamples(UniterError):
    """Some rows of a table cannot be used."""

    def __init__(
        self, table: "ExampleTable", rows: np.ndarray, problem: str, remedy: str, kind: str
    ) -> None:
        [first], [images] = (table.column(n, rows[:1]).to_pylist() for n in ("id", "images"))
        super().__init__(
            f"{len(rows):,} of the examples in {table} {problem}. The first has the id "
            f"{first!r} and the image {', '.join(images)}. {remedy}"
        )
        self.table, self.rows = table, rows
        self.problem, self.remedy, self.kind = problem, remedy, kind


class ExampleTable:
    """An example table that is open for reading, a few rows and columns at a time.

    Attributes:
        path: the file, or the local copy of one that is given by URL.
        digest: its SHA-256.
    """

    def __init__(self, examples: Path | Url) -> None:
        self._location, self.path = locate(examples), examples_path(examples)
        self.digest = sha256(self.path)
        is_large = self.path.stat().st_size >= LARGE
        [self._splits] = shared_table("splits", self.digest, self._read_splits, is_large)[0].chunks
        self._split_names = list(map(canonical_split, self._splits.dictionary.to_pylist()))
        self._file = pq.ParquetFile(self.path, page_checksum_verification=True)
        self.columns: list[str] = self._file.schema_arrow.names
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._group_sizes = np.array([group.num_rows for group in groups])

    def __str__(self) -> str:
        return str(self._location if isinstance(self._location, Url) else self.path)

    @property
    def splits(self) -> list[str]:
        return sorted(set(self._split_names))

    @property
    def row_count(self) -> int:
        return len(self._splits)

    def keep_splits_as_stored(self) -> None:
        """Keep a split that an earlier release stored as "Training" apart from train."""
        self._split_names = self._splits.dictionary.to_pylist()

    def rows(self, splits: str | Sequence[str]) -> np.ndarray:
        asked = [splits] if isinstance(splits, str) else splits
        names = [name if name in self._split_names else canonical_split(name) for name in asked]
        if absent := [name for name in names if name not in self.splits]:
            raise UniterError(
                f"{self} has no split named {absent[0]!r}. Use one of: {', '.join(self.splits)}."
            )
        wanted = np.isin(self._split_names, names)
        return np.flatnonzero(wanted[self._splits.indices.to_numpy()])

    def column(self, name: str, rows: np.ndarray) -> pa.Array:
        """Read these rows of a column, and only their row groups. A missing column is null."""
        if name not in self.columns:
            return pa.nulls(len(rows))
        rows = np.asarray(rows, np.int64)
        groups = self._group_sizes.cumsum().searchsorted(rows, side="right")
        is_read = np.bincount(groups, minlength=len(self._group_sizes)) > 0
        skipped = np.where(is_read, 0, self._group_sizes).cumsum()
        values = self._file.read_row_groups(np.flatnonzero(is_read).tolist(), [name])[0]
        return values.take(rows - skipped[groups]).combine_chunks()

    def image_names(self) -> pa.ChunkedArray:
        """Return the image names of every example, in any split."""
        return pc.list_flatten(self._file.read(["images"])[0])

    def names(self, rows: np.ndarray) -> list[str]:
        """Return each row's id and images, as messages show them."""
        ids, images = (self.column(name, rows).to_pylist() for name in ("id", "images"))
        return [
            f"{name!r} ({', '.join(keys)})" if keys else repr(name)
            for name, keys in zip(ids, images, strict=True)
        ]

    def refuse(
        self, rows: np.ndarray, problem: str, remedy: str, kind: str = "bad-examples"
    ) -> None:
        """Raise an error about these rows, if there are any. `kind` is for `uniter check`."""
        if len(rows):
            raise BadExamples(self, rows, problem, remedy, kind)

    def _read_splits(self) -> pa.Table:
        with open_examples(self.path) as file:
            return pa.table({"split": pc.dictionary_encode(file.read(["split"])[0])})
