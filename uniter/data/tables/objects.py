"""Reads the tables that are Python objects: DataFrames, `datasets`, Arrow's, and dicts of those.

Their libraries are slow to import and may be absent, so each is known by its methods.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from uniter.data.tables.columnar import ROWS_PER_READ, ArrowTable, ColumnarTable
from uniter.errors import UniterError


def open_object(source: Any) -> ColumnarTable:
    kind = type(source).__name__
    if isinstance(source, Mapping):
        if source and all(map(is_table_object, source.values())):
            parts = {str(split): open_object(part) for split, part in source.items()}
            return SplitTables(f"the {kind}", parts)
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        return PandasTable(source)
    elif hasattr(source, "with_format") and hasattr(source, "features"):
        return DatasetTable(source)
    elif hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns"):
        return ArrowStream(source)
    raise UniterError(
        f"A {kind} is not a table. Give a file's path, a DataFrame of pandas or polars, a pyarrow "
        "Table, a Dataset, or a dict of those by split. Rows or columns in a list or a dict go "
        "into pandas.DataFrame(...); a lazy table or a reader needs .collect() or .read_all()."
    )


def is_table_object(source: Any) -> bool:
    return any(hasattr(source, name) for name in ("iloc", "with_format", "__arrow_c_stream__"))


class PandasTable(ColumnarTable):
    """A pandas DataFrame. Arrow would refuse its PIL images and its columns of mixed types."""

    def __init__(self, frame: Any) -> None:
        super().__init__("the DataFrame")
        # An index with a name is a column, as it is in a saved file.
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        self._frame = frame.reset_index(levels) if levels else frame
        self.headings = list(map(str, self._frame.columns))

    def values(self, headings: Sequence[str], pixels: bool = False) -> Iterator[Sequence[Any]]:
        frame = self._frame.iloc[:, list(map(self.headings.index, headings))]
        for start in range(0, len(frame), size := 64 * ROWS_PER_READ):
            cells = frame.iloc[start : start + size].astype(object)
            rows = np.where(cells.isna(), None, cells).tolist()
            yield from map(_as_python, rows)

    def may_hold_photos(self, heading: str) -> bool:
        return self._frame.dtypes.iloc[self.headings.index(heading)].kind in "OSV"

    def is_longer_than(self, rows: int) -> bool:
        return len(self._frame) > rows


def _as_python(cell: Any) -> Any:
    """Return a cell with the types that a file's reader would give."""
    if isinstance(cell, str | int):
        return cell
    if isinstance(cell, bytearray | memoryview):  # as from Spark and from databases
        return bytes(cell)
    if isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.shape[2:] in [(3,), (4,)]:
        return Image.fromarray(cell)
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list | tuple | set):
        # A set's order differs from run to run.
        return list(map(_as_python, sorted(cell, key=str) if isinstance(cell, set) else cell))
    return str(cell) if isinstance(cell, PurePath) else cell


class ArrowStream(ArrowTable):
    """A table that gives a new Arrow stream whenever it is asked, as polars' and pyarrow's do."""

    def __init__(self, table: Any) -> None:
        name = "the DataFrame" if type(table).__name__ == "DataFrame" else "the Arrow table"
        super().__init__(name, pa.RecordBatchReader.from_stream(table).schema)
        self._table = table

    def batches(self, headings: Sequence[str], pixels: bool) -> Iterator[pa.RecordBatch]:
        for batch in pa.RecordBatchReader.from_stream(self._table):
            starts = range(0, len(batch), ROWS_PER_READ)
            yield from (batch.slice(start, ROWS_PER_READ) for start in starts)

    def is_longer_than(self, rows: int) -> bool:
        return len(self._table) > rows


class DatasetTable(ArrowTable):
    """A `Dataset` or an `IterableDataset`, whose photos are never decoded."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset.with_format("arrow")
        if dataset.features:
            schema = dataset.features.arrow_schema
        else:  # as after `map` on a stream
            schema = next(self._dataset.iter(ROWS_PER_READ), pa.table({})).schema
        # Like a file's name, this one tells an import the split.
        super().__init__(f"the {dataset.split} Dataset" if dataset.split else "the Dataset", schema)

    def batches(self, headings: Sequence[str], pixels: bool) -> Iterator[pa.Table]:
        return self._dataset.iter(ROWS_PER_READ)

    def is_longer_than(self, rows: int) -> bool:
        if hasattr(self._dataset, "__len__"):
            return len(self._dataset) > rows
        return any(islice(self.values(self.headings[:1]), rows, None))


class SplitTables(ColumnarTable):
    """Tables by split, such as a `DatasetDict`, end to end. A column `split` overrides them."""

    def __init__(self, name: str, parts: Mapping[str, ColumnarTable]) -> None:
        super().__init__(name)
        self._parts = parts
        headings = [heading for part in parts.values() for heading in part.headings]
        self.headings = list(dict.fromkeys([*headings, "split"]))

    def values(self, headings: Sequence[str], pixels: bool = False) -> Iterator[Sequence[Any]]:
        for split, part in self._parts.items():
            present = [heading for heading in headings if heading in part.headings]
            for row in part.values(present or part.headings[:1], pixels):
                cells = {"split": split} | dict(zip(present, row, strict=False))
                yield [cells.get(heading) for heading in headings]

    def may_hold_photos(self, heading: str) -> bool:
        parts = self._parts.values()
        return any(heading in part.headings and part.may_hold_photos(heading) for part in parts)

    def is_longer_than(self, rows: int) -> bool:
        return any(part.is_longer_than(rows) for part in self._parts.values())
