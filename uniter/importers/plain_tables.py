"""What the CSV, TSV and JSON Lines formats share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from uniter.data.tables import Column, read_table
from uniter.importers.format import Example, Format
from uniter.importers.record import Record

IMAGE_HEADINGS = (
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
)
IMAGE = Column("image", IMAGE_HEADINGS)
SPLIT = Column("split", required=False)


def optional(name: str, *aliases: str) -> Column:
    return Column(name, aliases, required=False)


def read_rows(
    path: Path, columns: Sequence[Column], mapping: Mapping[str, str]
) -> Iterator[tuple[Record, Example]]:
    """Each row, and the `id` and `split` of its example, if the table has them."""
    first = None
    for number, cells in read_table(path, [*columns, SPLIT], mapping):
        row = Record(f"{path}, line {number}", cells)
        given: Example = {name: row.text(name) for name in ("id", "split") if name in cells}
        first = given if first is None else first
        # A JSON line that lacks its split would otherwise end up in train.
        if uneven := given.keys() ^ first.keys():
            raise row.error(f"only some rows have {min(uneven)!r}. Give it in all.")
        yield row, given


def table_format(
    columns: Sequence[Column], example: Callable[[Record], Example], **targets: pa.DataType
) -> Format:
    """The format of tables in which each row is one example."""

    def read(path: Path, mapping: Mapping[str, str]) -> Iterator[Example]:
        return (example(row) | given for row, given in read_rows(path, columns, mapping))

    return Format(read, targets, has_columns=True)
