"""Outside annotation formats, turned into the example table."""

from uniter.importers.format import Format
from uniter.importers.pipeline import FORMATS, Summary, import_examples
from uniter.importers.selection import Selection

__all__ = ["FORMATS", "Format", "Selection", "Summary", "import_examples"]
