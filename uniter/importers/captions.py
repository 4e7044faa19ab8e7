"""Any CSV, TSV or JSON Lines table with an image and a caption in each row."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.data.tables import Column, read_table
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
    for number, row in read_table(path, COLUMNS, mapping):
        yield caption_example(f"{path}, line {number}", row)


FORMAT = Format(read, has_columns=True)
