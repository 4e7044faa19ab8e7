"""Streaming the rows of CSV, TSV, JSON Lines and .npz files, as people really save them."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path
from typing import Any

from uniter.data.arrays import array_names, read_arrays
from uniter.data.delimited import DELIMITERS, read_records
from uniter.data.text_files import Lines, line_error, read_lines
from uniter.errors import UniterError

HEADER_WITHIN_LINES = 100

Rows = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Column:
    """A wanted column. In a file, its heading is `name`, or failing that one of the `aliases`.

    A name with `*` in it stands for all the headings that it fits, each under its own name.
    """

    name: str
    aliases: tuple[str, ...] = ()
    required: bool = True


def read_table(
    path: Path, columns: Sequence[Column], mapping: Mapping[str, str] | None = None
) -> Rows:
    """Yield each row's line number and its values by column name, without surrounding spaces.

    Values are text, except for JSON lists and objects. Optional columns that the file lacks, or
    that are JSON's null, are left out. `mapping` gives the user's heading for a column, or "" to
    ignore an optional one.
    """
    finder = _ColumnFinder(path, columns, mapping or {})
    if path.suffix.lower() == ".npz":
        return _array_rows(path, finder)
    lines = read_lines(path)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    first = next((line.lstrip() for _, line in top if line.strip()), None)
    if first is None:
        raise UniterError(f"{path} is empty. Check the path, or copy it again.")
    if first.startswith("{") or {".json", ".jsonl"} & set(path.suffixes[-2:]):
        return _json_rows(path, chain(top, lines), finder)
    number, delimiter, header = _find_header(top, finder)
    return _delimited_rows(
        path, chain(top[number:], lines), delimiter, header, finder.places(number, header)
    )


class _ColumnFinder:
    """Finds the wanted columns among a file's headings, ignoring case, spaces and punctuation."""

    def __init__(self, path: Path, columns: Sequence[Column], mapping: Mapping[str, str]) -> None:
        self.path = path
        self.required = {column.name for column in columns if column.required}
        names = [column.name for column in columns]
        if unknown := sorted(mapping.keys() - names):
            raise UniterError(f"There is no column {unknown[0]!r} to map. Choose from {names}.")
        claimed = set(map(_plain, mapping.values()))
        self.wanted: dict[str, Column] = {}
        for column in columns:
            if heading := mapping.get(column.name):
                self.wanted[column.name] = Column(heading)
            elif column.required or not (column.name in mapping or column.name in claimed):
                aliases = tuple(alias for alias in column.aliases if _plain(alias) not in claimed)
                self.wanted[column.name] = replace(column, aliases=aliases)

    def found(self, headings: Sequence[str]) -> int:
        """How many of the required columns are there; if none is required, of the others."""
        columns = [c for c in self.wanted.values() if c.required] or self.wanted.values()
        return sum(bool(_fits(column, headings)) for column in columns)

    def places(self, number: int, headings: Sequence[str]) -> dict[str, int]:
        places: dict[str, int] = {}
        for name, column in self.wanted.items():
            fits = _fits(column, headings)
            if fits and "*" in column.name:
                places |= {headings[place]: place for place in fits}
            elif len(fits) == 1:
                places[name] = fits[0]
            elif fits or column.required:
                shown = [headings[place] for place in fits] or list(headings[:20])
                problem = "several columns could be" if fits else "no column is headed"
                raise line_error(
                    self.path,
                    number,
                    f"{problem} {column.name!r}: found {shown}. "
                    f"Head one column so, or choose one with --column {name}=HEADING.",
                )
        return places


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _natural_order(heading: str) -> list[str | int]:
    """Puts x2 before x10. Files that order their columns differently then read alike."""
    parts = re.split(r"(\d+)", heading.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _fits(column: Column, headings: Sequence[str]) -> list[int]:
    if "*" in column.name:
        pattern = column.name.casefold()
        fits = (i for i, each in enumerate(headings) if fnmatchcase(each.casefold(), pattern))
        return sorted(fits, key=lambda place: _natural_order(headings[place]))
    plain = list(map(_plain, headings))
    for names in ({_plain(column.name)}, set(map(_plain, column.aliases))):
        if places := [place for place, heading in enumerate(plain) if heading in names]:
            return places
    return []


def _array_rows(path: Path, finder: _ColumnFinder) -> Rows:
    headings = array_names(path)
    places = finder.places(1, headings)
    arrays = read_arrays(path, [headings[place] for place in places.values()])
    for number, cells in enumerate(zip(*arrays, strict=True), 1):
        yield number, {n: as_text(cell.tolist()) for n, cell in zip(places, cells, strict=True)}


def _json_rows(path: Path, lines: Lines, finder: _ColumnFinder) -> Rows:
    places_by_keys: dict[tuple[str, ...], dict[str, int]] = {}
    for number, line in lines:
        if not line.strip():
            continue
        remedy = "Write one JSON object on each line."
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise line_error(path, number, f"this is not JSON ({problem}). {remedy}") from error
        if not isinstance(record, dict):
            raise line_error(path, number, f"this is not a JSON object. {remedy}")
        keys, values = tuple(record), list(record.values())
        if keys not in places_by_keys:
            places_by_keys[keys] = finder.places(number, keys)
        cells = {
            name: as_text(values[at])
            for name, at in places_by_keys[keys].items()
            if values[at] is not None or name in finder.required
        }
        yield number, cells


def as_text(value: Any) -> Any:
    """A JSON value as a table's cell would hold it. Other values, such as lists, stay as is."""
    if isinstance(value, str):
        return value.strip()
    if not isinstance(value, int | float | None):
        return value
    # pandas writes whole numbers as 12.0 when their column has gaps.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else json.dumps(value)


def _find_header(top: list[tuple[int, str]], finder: _ColumnFinder) -> tuple[int, str, list[str]]:
    """The first line, and the delimiter, that give the most required columns."""
    candidates = [
        (number, delimiter, [cell.strip() for cell in cells])
        for number, line in top
        if line.strip()
        for delimiter in DELIMITERS
        for cells in csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter)
    ]

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
        number, _, cells = candidate
        return finder.found(cells), len(cells) > 1, -number, len(cells)

    return max(candidates, key=merit)


def _delimited_rows(
    path: Path, lines: Lines, delimiter: str, header: list[str], places: dict[str, int]
) -> Rows:
    width = max(place for place, heading in enumerate(header) if heading) + 1
    for number, cells in read_records(path, lines, delimiter, width):
        if cells == header:
            continue
        if not width <= len(cells) <= len(header) or any(cells[width:]):
            raise line_error(
                path,
                number,
                f"the header has {width} cells, and this row has {len(cells)}. Give every row "
                f"every cell, and put double quotes around text that contains {delimiter!r}.",
            )
        yield number, {name: cells[place] for name, place in places.items()}
