"""What every source of rows provides."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from uniter.data.examples import canonical_split
from uniter.data.tables.columns import Column, ColumnFinder
from uniter.data.tables.notation import Notation
from uniter.data.tables.row import Row
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

# For the commands that hold a whole table in memory. `uniter import` streams any number.
MAX_ROWS = 10_000_000

# For each row: its place for errors, its number from 1, and its cells by column name.
Cells = Iterator[tuple[str, int, dict[str, Any]]]


class Table(ABC):
    """A source of rows, which can be read any number of times.

    Attributes:
        path: its file, if it has one.
        rows_read: how many rows the latest complete reading gave.
        unit: what a row's number counts.
    """

    unit = "row"

    def __init__(self, name: Path | str) -> None:
        self.name, self.rows_read = str(name), 0
        self.path = name if isinstance(name, Path) else None
        self._said: set[str] = set()

    def __str__(self) -> str:
        return self.name

    def rows(
        self, columns: Sequence[Column], mapping: Mapping[str, str] | None = None
    ) -> Iterator[Row]:
        """Yield the rows that are not empty, with their values by column name.

        Optional columns that the table lacks, or that are null, are left out of a row. `mapping`
        gives the user's heading for a column, or "" to ignore an optional one.
        """
        read = partial(self.cells, ColumnFinder(columns, mapping or {}))
        notation, count = Notation(lambda: (cells for _, _, cells in read())), 0
        for place, line, cells in read():
            count += 1
            yield Row(place, cells, line, notation)
        self.rows_read = count

    def check_size(self, most: int = MAX_ROWS) -> None:
        """Refuse a table that is too long, without reading its rows."""
        if self.is_longer_than(most):
            raise UniterError(f"{self} has over {most:,} rows. Split it.")

    def say_once(self, message: str) -> None:
        """Tell the user what is not read, however often the table is."""
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)

    @abstractmethod
    def cells(self, finder: ColumnFinder) -> Cells: ...

    @abstractmethod
    def is_longer_than(self, rows: int) -> bool: ...


def cells_of_parts(name: str, kind: str, parts: Mapping[str, Table], finder: ColumnFinder) -> Cells:
    """Read the sheets or lists of one file. Several are read only if they are its splits."""
    are_splits = all(canonical_split(part) in ("train", "val", "test") for part in parts)
    if len(parts) > 1 and not (are_splits and "split" in finder.wanted):
        raise UniterError(
            f"{name} has the columns in several {kind}: {list(parts)}. Give each its own file."
        )
    for part, table in parts.items():
        split = {"split": part} if len(parts) > 1 else {}
        for place, line, cells in table.cells(finder):
            yield place, line, split | cells


def without_nulls(cells: dict[str, Any], finder: ColumnFinder) -> dict[str, Any]:
    """Delete the optional cells that are null, or NaN as pandas writes null."""
    for name in finder.optional:
        if name in cells and (cells[name] is None or cells[name] != cells[name]):
            del cells[name]
    return cells
