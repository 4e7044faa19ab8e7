"""Any CSV, TSV or JSON Lines table with an image and a caption in each row."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.data.tables import Column, read_table
from uniter.data.text_files import line_error
from uniter.importers.format import Example, Format, caption_example

IMAGE = Column(
    "image",
    (
        "image_name",
        "image_path",
        "image_file",
        "image_id",
        "file_name",
        "file_path",
        "file",
        "path",
        "img",
        "photo",
    ),
)
COLUMNS = [
    IMAGE,
    Column("caption", ("text", "sentence", "comment", "description", "title")),
    Column("id", ("caption_id",), required=False),
    Column("split", required=False),
]


def read(path: Path, mapping: Mapping[str, str]) -> Iterator[Example]:
    first = None
    for number, row in read_table(path, COLUMNS, mapping):
        # A JSON line that lacks its split would otherwise end up in train.
        if uneven := row.keys() ^ (first := first or row).keys():
            raise line_error(path, number, f"only some rows have {min(uneven)!r}. Give it in all.")
        yield caption_example(f"{path}, line {number}", row)


FORMAT = Format(read, has_columns=True)
