"""Tables whose header must be found among the rows: delimited text and spreadsheets."""

import csv
import logging
import re
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from uniter.data.delimited import DELIMITERS, read_records
from uniter.data.tables.columns import ColumnFinder
from uniter.data.tables.row import as_text, is_empty
from uniter.data.tables.table import Cells, Table, cells_of_parts
from uniter.data.text_files import TextFile, count_lines, line_error, read_lines
from uniter.errors import UniterError

HEADER_WITHIN_LINES = 100
_TOTALS = re.compile(r"(grand )?totals?:?(\|[-+\d.,e\s]+)+", re.IGNORECASE)

logger = logging.getLogger(__name__)


class Header(NamedTuple):
    line: int
    headings: list[str]
    delimiter: str = ""


def _best_header(candidates: Iterable[Header], finder: ColumnFinder) -> Header:
    """The first of those with the most required columns."""

    def score(header: Header) -> tuple[float, ...]:
        width = sum(map(bool, header.headings))
        return finder.found(header.headings), width > 1, -header.line, width

    return max(candidates, key=score, default=Header(1, []))


def _refuse_totals(place: str, last_row: list[Any]) -> None:
    """In a table of numbers, nothing else tells the sums from an example."""
    if _TOTALS.fullmatch("|".join(filter(None, (str(as_text(cell)) for cell in last_row)))):
        raise UniterError(f"{place}: this is a row of totals. Delete it.")


class DelimitedTable(Table):
    """CSV, TSV and their kin. The header decides the delimiter."""

    unit = "line"

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.path)
        self._file = file

    def cells(self, finder: ColumnFinder) -> Cells:
        path, lines = self._file.path, read_lines(*self._file)
        top = list(islice(lines, HEADER_WITHIN_LINES))
        candidates = (
            Header(number, [cell.strip() for cell in cells], delimiter)
            for number, line in top
            if line.strip()
            for delimiter in DELIMITERS
            for cells in csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter)
        )
        start, headings, delimiter = _best_header(candidates, finder)
        positions = finder.positions(f"{path}, line {start}", headings).items()
        width = max((at + 1 for at, heading in enumerate(headings) if heading), default=0)
        number, cells = start, headings
        for number, cells in read_records(path, chain(top[start:], lines), delimiter, width):
            if cells == headings:
                continue
            if len(cells) != width and (
                not width < len(cells) <= len(headings) or any(cells[width:])
            ):
                raise line_error(
                    path,
                    number,
                    f"the header has {width} cells, and this row has {len(cells)}: "
                    f"{delimiter.join(cells)[:80]!r}. Give every row every cell, and put double "
                    f"quotes around text that contains {delimiter!r}.",
                )
            yield f"{self.name}, line {number}", number, {n: cells[at] for n, at in positions}
        _refuse_totals(f"{self}, line {number}", cells)

    def is_longer_than(self, rows: int) -> bool:
        """Every line below the first counts, as that is quick."""
        return count_lines(*self._file, most=rows + 1) > rows + 1


class GridTable(Table):
    """Rows of cells in memory, such as a sheet's."""

    def __init__(self, name: str, grid: list[list[Any]]) -> None:
        super().__init__(name)
        self._grid = grid

    def header(self, finder: ColumnFinder) -> Header:
        top = enumerate(self._grid[:HEADER_WITHIN_LINES], 1)
        return _best_header((Header(n, [str(as_text(c)) for c in row]) for n, row in top), finder)

    def cells(self, finder: ColumnFinder) -> Cells:
        start, headings, _ = self.header(finder)
        positions = finder.positions(f"{self}, row {start}", headings).items()
        place, last = self.name, headings
        for number, row in enumerate(self._grid[start:], start + 1):
            if row != self._grid[start - 1] and not is_empty(row):
                place, last = f"{self.name}, row {number}", row
                yield place, number, {name: row[at] for name, at in positions}
        _refuse_totals(place, last)

    def is_longer_than(self, rows: int) -> bool:
        return len(self._grid) > rows + 1


class Workbook(Table):
    """An Excel or OpenDocument file. The rows are those of the visible sheet with the columns."""

    def __init__(self, path: Path) -> None:
        import python_calamine as calamine

        super().__init__(path)
        self._has_named_sheets = False
        # OpenDocument's merged cells are beyond the library.
        merges = path.suffix.lower() != ".ods"
        try:
            with path.open("rb") as file, calamine.load_workbook(file) as book:
                sheets = [
                    book.get_sheet_by_name(sheet.name, load_merged_cells=merges)
                    for sheet in book.sheets_metadata
                    if sheet.typ == calamine.SheetTypeEnum.WorkSheet
                    and sheet.visible == calamine.SheetVisibleEnum.Visible
                ]
        except calamine.CalamineError as error:
            raise UniterError(
                f"{path} is cut off, locked or no readable workbook ({error}). Save it again, "
                "without a password or cells far outside the table."
            ) from error
        self._sheets = {
            sheet.name: GridTable(f"{path}, sheet {sheet.name!r}", _grid(sheet, merges))
            for sheet in sheets
            if sheet.height
        }
        if not self._sheets:
            raise UniterError(f"{path} is empty. Check the path, or copy it again.")

    def cells(self, finder: ColumnFinder) -> Cells:
        headings = {name: sheet.header(finder).headings for name, sheet in self._sheets.items()}
        names = [name for name in headings if finder.accepts(headings[name])]
        # If none will do, the nearest explains what it lacks.
        names = names or [max(headings, key=lambda name: finder.found(headings[name]))]
        if (
            others := [name for name in headings if name not in names]
        ) and not self._has_named_sheets:
            logger.info("%s: the sheets %s lack the columns, and are not read.", self, others)
            self._has_named_sheets = True
        return cells_of_parts(self.name, "sheets", {n: self._sheets[n] for n in names}, finder)

    def is_longer_than(self, rows: int) -> bool:
        return any(sheet.is_longer_than(rows) for sheet in self._sheets.values())


def _grid(sheet: Any, merges: bool) -> list[list[Any]]:
    """A sheet's cells from A1. One that is merged over several rows stands in each of them."""
    grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else []:
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return grid
