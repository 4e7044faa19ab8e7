"""Finding the captions that fit a photo."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from uniter.data.tables import HEADER_WITHIN_LINES, MAX_ROWS, TABLE_SUFFIXES, Row, open_table
from uniter.data.text_files import TextFile, count_lines, read_lines
from uniter.errors import UniterError
from uniter.importers.captions import CAPTION, captions_in
from uniter.inference.search.search import Search, check_size


class CaptionSearch(Search):
    """`CaptionSearch(model, "captions.txt")("photo.jpg").hits`, with `caption`, `line` and `score`.

    Args:
        columns: as in `{"caption": HEADING}`, for a table.
        encoding: of a text file that has no byte order mark.
    """

    kind = "captions"

    def __init__(
        self,
        *arguments: Any,
        columns: Mapping[str, str] | None = None,
        encoding: str = "utf-8",
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._columns, self._encoding, self._stamp = columns or {}, encoding, (0, 0, 0)

    def _check_collection(self) -> None:
        if not self.collection.is_file():
            raise UniterError(f"{self.collection} is not a file. Give a file of captions.")

    def _read(self) -> tuple[np.ndarray, list[str]]:
        path, status = self.collection, self.collection.stat()
        if (stamp := (status.st_ino, status.st_size, status.st_ctime_ns)) != self._stamp:
            texts, lines, left_out = [], [], []
            for row in _rows(TextFile(path, self._encoding), self._columns):
                if not (captions := row.has("caption") and captions_in(row)):
                    left_out.append(f"{row.place}: the caption is empty.")
                    continue
                texts += captions
                lines += [row.line] * len(captions)
                check_size(len(texts), path)
            keys = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
            self._texts, self._lines, self._contents = texts, lines, (keys, left_out)
            self._stamp = stamp
        return self._contents

    def _query(self, query: Any) -> dict[str, Any]:
        return {"images": self._scorer.processor.regions([query])}

    def _side(self, items: np.ndarray) -> dict[str, Any]:
        return {"text": [self._texts[item] for item in items.tolist()]}

    def _hit(self, item: int) -> dict[str, Any]:
        return {"caption": self._texts[item], "line": self._lines[item]}


def _rows(file: TextFile, columns: Mapping[str, str]) -> Iterator[Row]:
    path = file.path
    if columns or TABLE_SUFFIXES & {s.lower() for s in path.suffixes[-2:]} or _has_header(file):
        table = open_table(*file)
        table.check_size()
        return table.rows([CAPTION], columns)
    check_size(count_lines(*file, most=MAX_ROWS), path)
    lines = ((number, line) for number, line in read_lines(*file) if line.strip())
    return (Row(f"{path}, line {number}", {"caption": line}, number) for number, line in lines)


def _has_header(file: TextFile) -> bool:
    """Tables do come as `captions.txt`. Unlike a sentence, a header has no space after a comma."""
    for _, line in islice(read_lines(*file), HEADER_WITHIN_LINES):
        cells = [cell.strip('"').casefold() for cell in re.split(r"[,;|\t]", line.strip())]
        if len(cells) > 1 and {CAPTION.name, *CAPTION.aliases} & set(cells):
            return True
    return False
