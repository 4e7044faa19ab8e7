"""Turns annotations in outside formats into the example table."""

from uniter.importers.format import Format, LeftOut, table_format
from uniter.importers.pipeline import Summary, import_examples
from uniter.importers.registry import FORMATS
from uniter.importers.selection import Selection

__all__ = [
    "FORMATS",
    "Format",
    "LeftOut",
    "Selection",
    "Summary",
    "import_examples",
    "table_format",
]
