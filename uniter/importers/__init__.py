"""Outside annotation formats, turned into the example table."""

from uniter.importers.format import Format, LeftOut
from uniter.importers.pipeline import import_examples
from uniter.importers.registry import FORMATS
from uniter.importers.selection import Selection
from uniter.importers.summary import Summary

__all__ = ["FORMATS", "Format", "LeftOut", "Selection", "Summary", "import_examples"]
