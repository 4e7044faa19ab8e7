"""Opening the captions that a search looks through, which needs no model and no torch."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from uniter.data.tables import HEADER_WITHIN_LINES, TABLE_SUFFIXES, Table, open_table
from uniter.data.tables.table import Cells, ColumnFinder
from uniter.data.text_files import TextFile, count_lines, read_lines
from uniter.errors import UniterError
from uniter.importers.captions import CAPTION


def open_captions(path: Path, columns: Mapping[str, str], encoding: str) -> Table:
    """Open a table, or a file with a caption on each line, and refuse one that is too long."""
    if not path.is_file():
        raise UniterError(f"{path} is not a file. Give a file of captions.")
    file, suffixes = TextFile(path, encoding), {suffix.lower() for suffix in path.suffixes[-2:]}
    is_table = columns or TABLE_SUFFIXES & suffixes or _has_header(file)
    table = open_table(*file) if is_table else CaptionLines(file)
    table.check_size()
    return table


class CaptionLines(Table):
    unit = "line"

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.path)
        self._file = file

    def cells(self, finder: ColumnFinder) -> Cells:
        for number, line in read_lines(*self._file):
            if line.strip():
                yield f"{self}, line {number}", number, {CAPTION.name: line}

    def is_longer_than(self, rows: int) -> bool:
        return count_lines(*self._file, most=rows) > rows


def _has_header(file: TextFile) -> bool:
    """Tables do come as `captions.txt`. Unlike a sentence, a header has no space after a comma."""
    for _, line in islice(read_lines(*file), HEADER_WITHIN_LINES):
        cells = [cell.strip('"').casefold() for cell in re.split(r"[,;|\t]", line.strip())]
        if len(cells) > 1 and {CAPTION.name, *CAPTION.aliases} & set(cells):
            return True
    return False
