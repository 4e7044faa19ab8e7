"""Defines a table as a source of rows, and finds the wanted columns among its headings."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from PIL.Image import Image

from uniter.data.examples import canonical_split
from uniter.data.tables.notation import Notation
from uniter.data.tables.row import Row
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

# For the commands that hold a whole table in memory. `uniter import` streams any number.
MAX_ROWS = 10_000_000

# For each row: its place for errors, its number from 1, and its cells by column name.
Cells = Iterator[tuple[str, int, dict[str, Any]]]


@dataclass(frozen=True)
class Column:
    """A wanted column. In a file, its heading is `name`, or failing that one of the `aliases`.

    A name with `*` in it stands for all the headings that it fits, each under its own name.
    """

    name: str
    aliases: tuple[str, ...] = ()
    required: bool = True


class ColumnFinder:
    """Finds the wanted columns among a table's headings, ignoring case, spaces and punctuation."""

    def __init__(self, columns: Sequence[Column], mapping: Mapping[str, str]) -> None:
        self.required = {column.name for column in columns if column.required}
        names = [column.name for column in columns]
        self.optional = set(names) - self.required
        if unknown := sorted(mapping.keys() - names):
            raise UniterError(f"There is no column {unknown[0]!r} to map. Choose from {names}.")
        claimed = set(map(_normalized, mapping.values()))
        self.wanted: dict[str, Column] = {}
        for column in columns:
            if heading := mapping.get(column.name):
                self.wanted[column.name] = Column(heading)
            elif column.required or not (column.name in mapping or column.name in claimed):
                aliases = tuple(
                    alias for alias in column.aliases if _normalized(alias) not in claimed
                )
                self.wanted[column.name] = replace(column, aliases=aliases)

    def coverage(self, headings: Sequence[str]) -> float:
        """Return the share of the required columns that is there, or of all if none is required."""
        columns = [c for c in self.wanted.values() if c.required] or self.wanted.values()
        return sum(bool(matching_positions(column, headings)) for column in columns) / len(columns)

    def accepts(self, headings: Sequence[str]) -> bool:
        return self.coverage(headings) == 1 if self.required else self.coverage(headings) > 0

    def positions(self, place: str, headings: Sequence[str]) -> dict[str, int]:
        """Return the position of each wanted column. `place` names the header in an error."""
        positions: dict[str, int] = {}
        for name, column in self.wanted.items():
            matches = matching_positions(column, headings)
            if matches and "*" in column.name:
                positions |= {headings[at]: at for at in matches}
            elif len(matches) == 1:
                positions[name] = matches[0]
            elif matches or column.required:
                shown = [headings[at] for at in matches] or list(headings[:20])
                problem = "several columns could be" if matches else "no column is headed"
                raise UniterError(
                    f"{place}: {problem} {column.name!r}: found {shown}. "
                    f"Head one column so, or choose one with --column {name}=HEADING."
                )
        return positions


def _normalized(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _natural_order(heading: str) -> list[str | int]:
    """Sort x2 before x10, so that files which order their columns differently read alike."""
    parts = re.split(r"(\d+)", heading.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def matching_positions(column: Column, headings: Sequence[str]) -> list[int]:
    if "*" in column.name:
        pattern = column.name.casefold()
        matches = (i for i, text in enumerate(headings) if fnmatchcase(text.casefold(), pattern))
        return sorted(matches, key=lambda at: _natural_order(headings[at]))
    plain = list(map(_normalized, headings))
    for names in ({_normalized(column.name)}, set(map(_normalized, column.aliases))):
        if positions := [at for at, heading in enumerate(plain) if heading in names]:
            return positions
    return []


class Table(ABC):
    """A source of rows, which can be read any number of times.

    Attributes:
        path: its file, if it has one.
        rows_read: how many rows the latest complete reading gave.
        unit: what a row's number counts.
        photo_headings: of the columns whose cells are photos, and not just their names.
    """

    unit = "row"
    photo_headings: Sequence[str] = ()

    def __init__(self, name: Path | str) -> None:
        self.name, self.rows_read = str(name), 0
        self.path = name if isinstance(name, Path) else None
        self._warnings: set[str] = set()

    def __str__(self) -> str:
        return self.name

    @property
    def folder(self) -> Path:
        """Return where the paths in its cells start."""
        return self.path.parent if self.path else Path()

    def photos(self) -> Iterator[tuple[str, bytes | Image]]:
        """Yield each photo that it holds, after the key that its row has in the photo's place."""
        return iter(())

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

    def check_size(self, max_rows: int = MAX_ROWS) -> None:
        """Refuse a table that is too long, without reading its rows."""
        if self.is_longer_than(max_rows):
            raise UniterError(f"{self} has over {max_rows:,} rows. Split it.")

    def warn_once(self, message: str) -> None:
        """Tell the user what is not read, however often the table is."""
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    @abstractmethod
    def cells(self, finder: ColumnFinder) -> Cells:
        """Yield the wanted cells of each row that is not empty."""

    @abstractmethod
    def is_longer_than(self, rows: int) -> bool:
        """Tell quickly whether the table has more rows than this."""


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
