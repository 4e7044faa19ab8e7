"""Reads delimited text and spreadsheets, whose header must be found among the rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from uniter.data.tables.delimited import DELIMITERS, Records, read_records
from uniter.data.tables.notation import is_number
from uniter.data.tables.row import as_text, is_empty
from uniter.data.tables.table import Cells, ColumnFinder, Table, cells_of_parts
from uniter.data.text_files import TextFile, count_lines, read_lines
from uniter.errors import UniterError

HEADER_WITHIN_LINES = 100
_TOTALS = re.compile(r"(grand )?totals?:?(\|[-+\d.,e\s]+)+", re.IGNORECASE)
# Markdown's rules and fences, and the end mark of DOS.
_DECORATION = re.compile(r"[-:=`\x1a]+")


class Header(NamedTuple):
    """A table's headings, with the last line that they take up. A sheet has no `delimiter`."""

    line: int
    headings: list[str]
    delimiter: str = ""


class HeadedTable(Table):
    """A table with a header, below which people also write units, totals and the header again."""

    def cells_below(self, header: Header, records: Records, finder: ColumnFinder) -> Cells:
        start, headings, delimiter = header
        prefix = f"{self}, {self.unit} "
        positions = finder.positions(f"{prefix}{start}", headings).items()
        names, width = {heading.lower() for heading in headings}, _width(headings)
        first = next((at for at, heading in enumerate(headings) if heading), 0)
        top = list(islice(records, HEADER_WITHIN_LINES))
        if top and (_is_decoration(top[0][1]) or (top[1:] and _are_units(top[0][1], top[1][1]))):
            self.warn_once(f"{prefix}{top.pop(0)[0]} is passed over as a part of the header.")
        # An empty cell beyond the header may come from a stray delimiter, unless every row has it.
        lengths = {len(cells) for _, cells in top}
        is_padded = len(lengths) == 1 and max(lengths) > len(headings)
        allowed = lengths if is_padded else range(width, len(headings) + 1)
        place, cells = self.name, headings
        for number, cells in chain(top, records):
            place = f"{prefix}{number}"
            if (is_padded or len(cells) != width) and delimiter:
                if _is_decoration(cells):
                    continue
                if len(cells) not in allowed or any(cells[width:]):
                    raise UniterError(
                        f"{place}: the header has {width} cells, and this row has {len(cells)}: "
                        f"{delimiter.join(cells)[:80]!r}. Give every row as many cells, and put "
                        f"double quotes around text that contains {delimiter!r}."
                    )
            if str(cells[first]).lower() in names and _repeats(_texts(cells), names):
                # Files that were joined may order their columns differently.
                positions = finder.positions(place, _texts(cells)).items()
            elif "" in cells and "" in cells[first:width] and _are_totals(cells):
                self.warn_once(f"{place} is passed over as a row of totals.")
                cells = headings
            else:
                yield place, number, {name: cells[at] for name, at in positions}
        # With every cell filled, it could be an example too.
        if _are_totals(cells):
            raise UniterError(f"{place}: this is a row of totals. Delete it.")


def _best_header(candidates: Iterable[Header], finder: ColumnFinder) -> Header:
    """Return the first of the candidates that have the most required columns."""

    def score(header: Header) -> tuple[float, ...]:
        width = sum(map(bool, header.headings))
        return finder.coverage(header.headings), width > 1, -header.line, width

    return max(candidates, key=score, default=Header(1, []))


def _texts(cells: list[Any]) -> list[str]:
    return [str(as_text(cell)) for cell in cells]


def _width(headings: list[str]) -> int:
    return max((at + 1 for at, heading in enumerate(headings) if heading), default=0)


def _repeats(cells: list[str], headings: set[str]) -> bool:
    return {cell.lower() for cell in cells} - {""} == headings - {""}


def _is_decoration(cells: list[Any]) -> bool:
    return bool(_DECORATION.fullmatch("".join(_texts(cells))))


def _are_units(cells: list[Any], below: list[Any]) -> bool:
    """Tell whether a row holds units: words above numbers, and nothing above the texts."""
    pairs = list(zip(_texts(cells), _texts(below), strict=False))
    has_gap = any(under and not cell for cell, under in pairs)
    return has_gap and all(is_number(under) > is_number(cell) for cell, under in pairs if cell)


def _are_totals(cells: list[Any]) -> bool:
    # This runs for every row that has an empty cell.
    if "total" not in str(next(filter(None, cells), "")).lower():
        return False
    return bool(_TOTALS.fullmatch("|".join(filter(None, _texts(cells)))))


class DelimitedTable(HeadedTable):
    """A CSV file, a TSV file or the like, whose header decides the delimiter."""

    unit = "line"

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.path)
        self._file = file

    def cells(self, finder: ColumnFinder) -> Cells:
        lines = read_lines(*self._file)
        top = list(islice(lines, HEADER_WITHIN_LINES))
        header = _best_header(candidate_headers([line for _, line in top]), finder)
        if "\0" in "".join(header.headings):
            raise UniterError(
                f"{self}, line {header.line}: this is not plain text, as it has NUL characters. "
                'Name its encoding, as in --encoding utf-16-le, or save it as "CSV UTF-8".'
            )
        lines = chain(top[header.line :], lines)
        records = read_records(self._file.path, lines, header.delimiter, _width(header.headings))
        return self.cells_below(header, records, finder)

    def is_longer_than(self, rows: int) -> bool:
        """Count every line below the first as a row, as that is quick."""
        return count_lines(*self._file, rows + 1) > rows + 1


def candidate_headers(lines: list[str]) -> Iterator[Header]:
    """Yield each way in which a header could start on one of these lines."""
    for at, line in enumerate(lines):
        for delimiter in DELIMITERS if line.strip() else ():
            reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter)
            cells = next(reader)
            if cells[-1].endswith("\n"):  # A quote is still open.
                with suppress(csv.Error):
                    wrapped = csv.reader(lines[at:], delimiter=delimiter, strict=True)
                    cells, reader = next(wrapped), wrapped
            yield Header(at + reader.line_num, [cell.strip() for cell in cells], delimiter)


class GridTable(HeadedTable):
    """A table whose cells are in memory, such as one sheet of a workbook."""

    def __init__(self, name: str, grid: list[list[Any]]) -> None:
        super().__init__(name)
        self._grid = grid

    def header(self, finder: ColumnFinder) -> Header:
        top = enumerate(self._grid[:HEADER_WITHIN_LINES], 1)
        return _best_header((Header(number, _texts(row)) for number, row in top), finder)

    def cells(self, finder: ColumnFinder) -> Cells:
        header = self.header(finder)
        rows = enumerate(self._grid[header.line :], header.line + 1)
        return self.cells_below(header, (pair for pair in rows if not is_empty(pair[1])), finder)

    def is_longer_than(self, rows: int) -> bool:
        return len(self._grid) > rows + 1


class Workbook(Table):
    """An Excel or OpenDocument file. The rows are those of the visible sheet with the columns."""

    def __init__(self, path: Path) -> None:
        import python_calamine as calamine

        super().__init__(path)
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
        names = names or [max(headings, key=lambda name: finder.coverage(headings[name]))]
        if others := [name for name in headings if name not in names]:
            self.warn_once(f"{self}: the sheets {others} lack the columns, and are not read.")
        return cells_of_parts(self.name, "sheets", {n: self._sheets[n] for n in names}, finder)

    def is_longer_than(self, rows: int) -> bool:
        return any(sheet.is_longer_than(rows) for sheet in self._sheets.values())


def _grid(sheet: Any, merges: bool) -> list[list[Any]]:
    """Return a sheet's cells from A1. A cell that is merged over rows stands in each of them."""
    grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else []:
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return grid
