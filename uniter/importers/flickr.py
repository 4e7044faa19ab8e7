"""The token files of Flickr8k and Flickr30k: `name#n<TAB>caption` on each line."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.data.text_files import line_error, read_lines
from uniter.importers.format import Example, Format, caption_example

_LINE = re.compile(r"(?P<id>(?P<image>[^\t]*?)#\d+)(?:\s+|$)(?P<caption>.*)")


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example]:
    for number, line in read_lines(path):
        if match := _LINE.fullmatch(line.strip()):
            yield caption_example(f"{path}, line {number}", match.groupdict())
        elif line.strip():
            raise line_error(
                path,
                number,
                f"expected `name#n<TAB>caption`, found {line.strip()[:60]!r}. "
                "Correct the line; or, for a table with a header, use `uniter import captions`.",
            )


def split_files(path: Path) -> dict[str, Path]:
    lists = {s: path.with_name(f"Flickr_8k.{s}Images.txt") for s in ("train", "dev", "test")}
    return {split: file for split, file in lists.items() if file.is_file()}


FORMAT = Format(read, split_files=split_files)
