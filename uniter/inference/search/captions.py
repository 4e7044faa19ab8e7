"""Finding the captions that fit a photo."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from uniter.data.tables import Table
from uniter.importers.captions import CAPTION, captions_in
from uniter.inference.caption_file import open_captions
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
        self._columns, self._encoding = columns or {}, encoding
        self._stamp: tuple[int, ...] | None = None
        self._unread: Table | None = None
        super().__init__(*arguments, **options)

    def _check_collection(self) -> None:
        """Opens the file, unless it is as it was."""
        status = self.collection.stat() if self.collection.is_file() else None
        stamp = status and (status.st_ino, status.st_size, status.st_ctime_ns)
        if not stamp or stamp != self._stamp:
            self._unread = open_captions(self.collection, self._columns, self._encoding)
            self._stamp = stamp

    def _read(self) -> tuple[np.ndarray, list[str]]:
        if self._unread:
            texts, lines, left_out = [], [], []
            for row in self._unread.rows([CAPTION], self._columns):
                if not (captions := row.has("caption") and captions_in(row)):
                    left_out.append(f"{row.place}: the caption is empty.")
                    continue
                texts += captions
                lines += [row.line] * len(captions)
                check_size(len(texts), self.collection)
            keys = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
            self._texts, self._lines, self._contents = texts, lines, (keys, left_out)
            self._unread = None
        return self._contents

    def _query(self, query: Any) -> dict[str, Any]:
        return {"images": self._scorer.processor.regions([query])}

    def _side(self, items: np.ndarray) -> dict[str, Any]:
        return {"text": [self._texts[item] for item in items.tolist()]}

    def _hit(self, item: int) -> dict[str, Any]:
        return {"caption": self._texts[item], "line": self._lines[item]}
