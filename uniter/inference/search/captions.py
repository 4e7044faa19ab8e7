"""Finding the captions that fit a photo."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from uniter.data.tables import read_table
from uniter.data.text_files import line_error, read_lines
from uniter.errors import UniterError
from uniter.importers.captions import COLUMNS
from uniter.inference.search.search import Search, check_size, is_text

[CAPTION] = [column for column in COLUMNS if column.name == "caption"]
TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".npz"}


class CaptionSearch(Search):
    """`CaptionSearch(model, "captions.txt")("photo.jpg").hits`, with `caption`, `line` and `score`.

    Args:
        columns: as in `{"caption": HEADING}`, for a table.
    """

    kind = "captions"

    def __init__(
        self, *arguments: Any, columns: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._columns, self._stamp = columns or {}, (0, 0, 0)

    def _check_collection(self) -> None:
        if not self.collection.is_file():
            raise UniterError(f"{self.collection} is not a file. Give a file of captions.")

    def _read(self) -> tuple[np.ndarray, list[str]]:
        path, status = self.collection, self.collection.stat()
        if (stamp := (status.st_ino, status.st_size, status.st_ctime_ns)) != self._stamp:
            texts, lines, left_out = [], [], []
            for number, text in _captions(path, self._columns):
                if text == "":
                    left_out.append(f"{path}, line {number}: the caption is empty.")
                    continue
                if not is_text(text):
                    raise line_error(path, number, "the caption is not one text. Correct it.")
                texts.append(text)
                lines.append(number)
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


def _captions(path: Path, columns: Mapping[str, str]) -> Iterator[tuple[int, Any]]:
    if columns or TABLE_SUFFIXES & {s.lower() for s in path.suffixes[-2:]} or _has_header(path):
        return ((number, row["caption"]) for number, row in read_table(path, [CAPTION], columns))
    return ((number, line.strip()) for number, line in read_lines(path) if line.strip())


def _has_header(path: Path) -> bool:
    """Tables do come as `captions.txt`. Unlike a sentence, a header has no space after a comma."""
    first = next((line for _, line in read_lines(path) if line.strip()), "")
    cells = [cell.strip('"').casefold() for cell in re.split(r"[,;|\t]", first.strip())]
    return len(cells) > 1 and not {CAPTION.name, *CAPTION.aliases}.isdisjoint(cells)
