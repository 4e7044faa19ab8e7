"""The one reader of users' tables, whatever the file's type and however it was saved."""

from uniter.data.tables.columns import Column
from uniter.data.tables.files import TABLE_SUFFIXES, open_table
from uniter.data.tables.grids import HEADER_WITHIN_LINES
from uniter.data.tables.row import Row
from uniter.data.tables.table import MAX_ROWS, Table

__all__ = [
    "HEADER_WITHIN_LINES",
    "MAX_ROWS",
    "TABLE_SUFFIXES",
    "Column",
    "Row",
    "Table",
    "open_table",
]
