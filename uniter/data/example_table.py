"""Reading the rows and columns of an example table that a run needs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from uniter.config import Url, locate
from uniter.data.cache import shared_table
from uniter.data.examples import canonical_split, examples_path, open_examples
from uniter.errors import UniterError
from uniter.files import sha256

LARGE = 4_000_000  # bytes of a table, from which ranks share one check of its pages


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
        self.table, self.rows, self.problem, self.remedy = table, rows, problem, remedy
        self.kind = kind


class ExampleTable:
    """
    Attributes:
        path: the file, or the local copy of one that is given by URL.
        digest: its SHA-256.
    """

    def __init__(self, examples: Path | Url) -> None:
        self._given, self.path = locate(examples), examples_path(examples)
        self.digest = sha256(self.path)
        is_large = self.path.stat().st_size >= LARGE
        [self._splits] = shared_table("splits", self.digest, self._read_splits, is_large)[0].chunks
        self._split_names = list(map(canonical_split, self._splits.dictionary.to_pylist()))
        self._file = pq.ParquetFile(self.path, page_checksum_verification=True)
        self.columns: list[str] = self._file.schema_arrow.names
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._group_sizes = np.array([group.num_rows for group in groups])

    def __str__(self) -> str:
        return str(self._given if isinstance(self._given, Url) else self.path)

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
        """A column that the table lacks is all null. Only the groups of these rows are read."""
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
        """For messages."""
        pairs = zip(
            *(self.column(name, rows).to_pylist() for name in ("id", "images")), strict=True
        )
        return [
            f"{name!r} ({', '.join(images)})" if images else repr(name) for name, images in pairs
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
