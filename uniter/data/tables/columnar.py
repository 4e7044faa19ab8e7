"""Reads the tables that are stored column by column: Parquet files and NumPy's .npz."""

import json
import zipfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from uniter.data.tables.row import is_empty
from uniter.data.tables.table import Cells, ColumnFinder, Table, without_nulls
from uniter.errors import UniterError

ROWS_PER_READ = 1024


class ColumnarTable(Table):
    """A file of equally long columns, of which only the wanted ones are read."""

    path: Path
    headings: list[str]

    @abstractmethod
    def values(self, headings: Sequence[str]) -> Iterator[Sequence[Any]]:
        """Yield each row's values in these columns."""

    def cells(self, finder: ColumnFinder) -> Cells:
        positions = finder.positions(self.name, self.headings)
        headings = [self.headings[at] for at in positions.values()] or self.headings[:1]
        empty_rows = None
        for number, values in enumerate(self.values(headings), 1):
            if is_empty(values):
                if empty_rows is None:
                    rows = enumerate(self.values(self.headings), 1)
                    empty_rows = {number for number, row in rows if is_empty(row)}
                if number in empty_rows:
                    continue
            cells = dict(zip(positions, values, strict=False))
            yield f"{self.name}, row {number}", number, without_nulls(cells, finder)


class ParquetTable(ColumnarTable):
    """A Parquet file. Hugging Face's images are read by their path, and its classes by name."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as file:
            self._schema, self._length = file.schema_arrow, file.metadata.num_rows
        self.headings = self._schema.names

    def values(self, headings: Sequence[str]) -> Iterator[Sequence[Any]]:
        # The pixels of an image stay on the disk.
        wanted = [f"{name}.path" if self._is_image(name) else name for name in headings]
        classes = list(map(self._class_names, headings))
        with self._open() as file:
            for batch in file.iter_batches(ROWS_PER_READ, columns=wanted, use_threads=False):
                columns = map(_as_python, map(batch.column, headings), classes)
                yield from zip(*columns, strict=True)

    def is_longer_than(self, rows: int) -> bool:
        return self._length > rows

    def _is_image(self, heading: str) -> bool:
        kind = self._schema.types[self.headings.index(heading)]
        return pa.types.is_struct(kind) and set(kind.names) == {"bytes", "path"}

    def _class_names(self, heading: str) -> dict[int, str]:
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            feature = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"][heading]
            return dict(enumerate(feature.get("feature", feature)["names"]))
        return {}

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self.path, page_checksum_verification=True) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            raise UniterError(
                f"{self} is cut off, damaged or not Parquet ({error}). Copy it again."
            ) from error


def _as_python(column: pa.Array, classes: dict[int, str]) -> list[Any]:
    def named(value: Any) -> Any:
        """Name a class. The class -1, which stands for no label, becomes None."""
        return list(map(named, value)) if isinstance(value, list) else classes.get(value)

    if pa.types.is_timestamp(column.type):
        # Python's dates have no nanoseconds.
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    if column.type in (pa.binary(), pa.large_binary()):
        # Some writers do not mark their text as such.
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.string())
    return list(map(named, column.to_pylist())) if classes else column.to_pylist()


class ArrayTable(ColumnarTable):
    """An .npz file: each array is a column, with a row along its first axis."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            with zipfile.ZipFile(path) as archive:
                self.headings = [name.removesuffix(".npy") for name in archive.namelist()]
        except zipfile.BadZipFile as error:
            raise UniterError(f"{path} is cut off, or is no .npz file. Save it again.") from error

    def values(self, headings: Sequence[str]) -> Iterator[Sequence[Any]]:
        for cells in zip(*self._arrays(headings), strict=True):
            yield [cell.tolist() for cell in cells]

    def is_longer_than(self, rows: int) -> bool:
        return any(len(array) > rows for array in self._arrays(self.headings[:1]))

    def _arrays(self, names: Sequence[str]) -> list[np.ndarray]:
        try:
            with np.load(self.path, allow_pickle=False) as file:
                arrays = [np.atleast_1d(file[name]) for name in names]
        except (ValueError, zipfile.BadZipFile) as error:
            raise UniterError(
                f"{self} cannot be read ({error}). Save it with arrays of numbers or strings."
            ) from error
        if len(lengths := {len(a): name for name, a in zip(names, arrays, strict=True)}) > 1:
            sizes = " and ".join(f"{length} in {name}" for length, name in lengths.items())
            raise UniterError(f"{self} has {sizes}. Give every array one row for each example.")
        return [array.astype(str) if array.dtype.kind == "S" else array for array in arrays]
