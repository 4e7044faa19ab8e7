"""The token files of Flickr8k and Flickr30k: `name#n<TAB>caption` on each line."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.data.delimited import read_records
from uniter.data.text_files import line_error, read_lines
from uniter.importers.format import Example, Format
from uniter.importers.record import Record

_ID = re.compile(r"(?P<image>.*)#\d+")


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example]:
    for number, cells in read_records(path, read_lines(path), "\t", width=2):
        match = _ID.fullmatch(cells[0])
        if not match or len(cells) < 2 or any(cells[2:]):
            raise line_error(
                path,
                number,
                f"expected `name#n<TAB>caption`, found {'<TAB>'.join(cells)[:80]!r}. "
                "Correct the line; or, for a table with a header, use `uniter import captions`.",
            )
        row = Record(f"{path}, line {number}", {"image": match["image"], "caption": cells[1]})
        yield {"id": cells[0], "images": [row.text("image")], "text": row.text("caption")}


def split_files(path: Path) -> dict[str, Path]:
    lists = {s: path.with_name(f"Flickr_8k.{s}Images.txt") for s in ("train", "dev", "test")}
    return {split: file for split, file in lists.items() if file.is_file()}


FORMAT = Format(read, split_files=split_files)
