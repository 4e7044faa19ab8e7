"""Reads users' tables as rows, whatever their type and however they were saved."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from uniter.data.tables.columnar import ArrayTable, ParquetTable
from uniter.data.tables.grids import HEADER_WITHIN_LINES, DelimitedTable, Workbook
from uniter.data.tables.json_tables import JsonArray, JsonDocument, JsonLines
from uniter.data.tables.objects import is_table_object, open_object
from uniter.data.tables.row import Row
from uniter.data.tables.table import MAX_ROWS, Column, Table
from uniter.data.text_files import TextFile, read_text
from uniter.errors import UniterError

__all__ = [
    "HEADER_WITHIN_LINES",
    "MAX_ROWS",
    "TABLE_SUFFIXES",
    "Column",
    "Row",
    "Table",
    "TableSource",
    "as_sources",
    "open_table",
]


BINARY_TABLES: dict[str, Callable[[Path], Table]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], Workbook),
    **dict.fromkeys([".parquet", ".pq"], ParquetTable),
    ".npz": ArrayTable,
}
TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", *BINARY_TABLES}

# A `Table`, a path, or an object of a library that need not be installed, such as a DataFrame.
type TableSource = Any


def as_sources(sources: TableSource | Iterable[TableSource]) -> list[Path | Table]:
    """List one source or several: each a path, or an object opened as a table."""
    is_one = isinstance(sources, str | bytes | Mapping) or is_table_object(sources)
    several = sources if isinstance(sources, Iterable) and not is_one else [sources]
    return [Path(s) if isinstance(s, str | os.PathLike) else open_table(s) for s in several]


def open_table(source: TableSource, encoding: str = "utf-8") -> Table:
    """Open a file or an object of any type. `encoding` is for text without a byte order mark."""
    if isinstance(source, Table):
        return source
    if not isinstance(source, str | os.PathLike):
        return open_object(source)
    path = Path(source)
    # A pipe will not do, as a table may be read more than once.
    if not path.is_file():
        raise UniterError(f"{path} is not a file. Check the path.")
    if kind := BINARY_TABLES.get(path.suffix.lower()):
        return kind(path)
    file, suffixes = TextFile(path, encoding), {suffix.lower() for suffix in path.suffixes[-2:]}
    start = "".join(islice(filter(str.strip, read_text(*file)), 2)).lstrip()
    if not start:
        raise UniterError(f"{path} is empty. Check the path, or copy it again.")
    if re.match(r"\[\s*[{\]]", start):
        return JsonArray(file)
    if start.startswith("{") and ".json" in suffixes:
        return JsonDocument(file)
    is_json = start.startswith("{") or suffixes & {".json", ".jsonl", ".ndjson"}
    return JsonLines(file) if is_json else DelimitedTable(file)
