"""Splits lines into cells, under the quoting habits of each delimiter."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from uniter.data.text_files import MAX_LINE_LENGTH, Lines, line_error
from uniter.errors import UniterError

DELIMITERS = "\t,;|"

# The number and the cells of each row that is not empty.
Records = Iterator[tuple[int, list[Any]]]


def read_records(path: Path, lines: Lines, delimiter: str, width: int) -> Records:
    """Yield the first line's number and the trimmed cells of each record that is not empty.

    `width` is the number of cells that a record should have. The caller checks it.
    """
    if delimiter in ",;":
        records = _quoted_records(path, lines, delimiter)
    else:
        records = _loosely_quoted_records(path, lines, delimiter, width)
    for number, cells in records:
        if any(cells := [cell.strip() for cell in cells]):
            yield number, cells


def _quoted_records(path: Path, lines: Lines, delimiter: str) -> Records:
    start = 0

    def texts() -> Iterator[str]:
        nonlocal start
        for number, line in lines:
            start = start or number
            yield line

    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield start, cells
            start = 0
    except csv.Error as error:
        raise _bad_quotes(path, start) from error


def _loosely_quoted_records(path: Path, lines: Lines, delimiter: str, width: int) -> Records:
    """Split lines in which a quote may be plain text.

    Spreadsheets quote tab-separated cells as in CSV, and scripts do not. So an open quote
    runs on to the next line, unless both lines are whole rows.
    """

    def whole(text: str) -> bool:
        return text.count(delimiter) >= width - 1

    def cells(text: str) -> list[str]:
        if '"' in text:
            with suppress(csv.Error):
                unquoted = next(csv.reader([text], delimiter=delimiter, strict=True))
                if len(unquoted) >= width:
                    return unquoted
        if "\n" in text.rstrip():
            raise _bad_quotes(path, start)
        return text.split(delimiter)

    start, record = 0, ""
    for number, line in lines:
        runs_on = record.count('"') % 2 and not (whole(record) and whole(line))
        if runs_on and len(record) < MAX_LINE_LENGTH:
            record += line
        else:
            yield start, cells(record)
            start, record = number, line
    yield start, cells(record)


def _bad_quotes(path: Path, number: int) -> UniterError:
    return line_error(
        path,
        number,
        f"a quote is not closed where its cell ends, or the cell has over "
        f'{csv.field_size_limit():,} characters. Close it, and write "" for a quote inside it.',
    )
