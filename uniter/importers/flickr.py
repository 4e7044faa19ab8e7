"""The token files of Flickr8k and Flickr30k: `name#n<TAB>caption` on each line."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from uniter.data.delimited import read_records
from uniter.data.tables import HEADER_WITHIN_LINES
from uniter.data.text_files import TextFile, line_error, read_lines
from uniter.errors import UniterError
from uniter.importers.flaws import Flaws
from uniter.importers.format import Example, Format, LeftOut, Note

EXPECTED = "expected `name#n<TAB>caption`"

_ID = re.compile(r"(?P<image>.*\S) *#\d+")
# A spreadsheet may have saved the file with another delimiter.
_FIRST_CELL = re.compile(r"""(?:\.\w+|^\S+?)#\d+"? *(?P<delimiter>[\t,;|])""")


def read(file: TextFile, _: Mapping[str, str]) -> Iterator[Example | LeftOut | Note]:
    path, flaws = file.path, Flaws(file.path)
    start, delimiter = _first_caption(file)
    for number, cells in read_records(path, read_lines(*file), delimiter, width=2):
        if number < start:
            yield "Lines passed over before the first caption"
            continue
        with flaws:
            match = _ID.fullmatch(cells[0])
            if not match or len(cells) < 2 or any(cells[2:]):
                found = "<TAB>".join(cells)[:80]
                raise line_error(path, number, f"{EXPECTED}, found {found!r}. Correct the line.")
            if not cells[1]:
                raise line_error(path, number, "the caption is empty. Correct the line.")
            yield {"id": cells[0], "images": [match["image"]], "text": cells[1]}
    yield from flaws.left_out()


def _first_caption(file: TextFile) -> tuple[int, str]:
    """Find its line's number, below any title and headings, and the delimiter."""
    for number, line in islice(read_lines(*file), HEADER_WITHIN_LINES):
        if match := _FIRST_CELL.search(line):
            return number, match["delimiter"]
    raise UniterError(
        f"{file.path}: {EXPECTED} in one of its first {HEADER_WITHIN_LINES} lines. "
        "For a table of images and captions, use `uniter import captions`."
    )


def split_files(path: Path) -> dict[str, Path]:
    lists = {s: path.with_name(f"Flickr_8k.{s}Images.txt") for s in ("train", "dev", "test")}
    return {split: file for split, file in lists.items() if file.is_file()}


FORMAT = Format(read, split_files=split_files, open=TextFile)
