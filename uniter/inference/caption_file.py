"""Opening the captions that a search looks through, which needs no model and no torch."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from uniter.data.store.format import file_stamp
from uniter.data.tables import HEADER_WITHIN_LINES, TABLE_SUFFIXES, Table, open_table
from uniter.data.tables.grids import candidate_headers
from uniter.data.tables.table import Cells, ColumnFinder
from uniter.data.text_files import TextFile, count_lines, read_lines
from uniter.errors import UniterError
from uniter.importers.captions import CAPTION


class CaptionFile:
    """A table of captions, or a file with one on each line. One that is too long is refused."""

    def __init__(self, path: Path | str, columns: Mapping[str, str], encoding: str) -> None:
        self.path, self.columns, self._encoding = Path(path).absolute(), columns, encoding
        self._stamp: int | None = None
        self.open()

    def open(self) -> Table:
        """Return the file's table, which is the same object until the file changes."""
        if not self.path.is_file():
            raise UniterError(f"{self.path} is not a file. Give a file of captions.")
        if (stamp := file_stamp(b"", self.path.stat())) != self._stamp:
            file = TextFile(self.path, self._encoding)
            self._table = open_table(*file) if self.columns or _is_table(file) else _Lines(file)
            self._table.check_size()
            self._stamp = stamp
        return self._table


def _is_table(file: TextFile) -> bool:
    """Tell a table by its extension or, since some come as `captions.txt`, by its header."""
    if TABLE_SUFFIXES & {suffix.lower() for suffix in file.path.suffixes[-2:]}:
        return True
    top = [line for _, line in islice(read_lines(*file), HEADER_WITHIN_LINES)]
    # "A logo, text, and a dog" is a sentence, while "image, caption" is a header.
    sentences = {line for line in top if re.search("[,;|] ", line) and re.search(r"\w \w", line)}
    headers = candidate_headers([line for line in top if line not in sentences])
    finder = ColumnFinder([CAPTION], {})
    return any(len(header.headings) > 1 and finder.accepts(header.headings) for header in headers)


class _Lines(Table):
    """A table without a header, in which each line is a caption."""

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
