"""What the formats that read a table share."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import pyarrow as pa

from uniter.data.tables import Column, Row, Table, open_table
from uniter.importers.format import Example, Format, LeftOut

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
    table: Table, columns: Sequence[Column], mapping: Mapping[str, str]
) -> Iterator[tuple[Row, Example]]:
    """Yield each row, with the `id` and `split` of its example if the table has them."""
    first = None
    for row in table.rows([*columns, SPLIT], mapping):
        names: dict[str, str] = {}
        for name in ("id", "split"):
            if name in row.values:
                names[name] = row.text(name)
        first = names if first is None else first
        # A JSON line that lacks its split would otherwise end up in train.
        if names.keys() != first.keys():
            raise row.error(f"only some rows have {min({*names} ^ {*first})!r}. Give it in all.")
        yield row, names


def table_format(
    columns: Sequence[Column], example: Callable[[Row], Example | LeftOut], **targets: pa.DataType
) -> Format:
    """The format of tables in which each row is one example."""

    def read(table: Table, mapping: Mapping[str, str]) -> Iterator[Example | LeftOut]:
        for row, names in read_rows(table, columns, mapping):
            item = example(row)
            yield item if isinstance(item, LeftOut) else item | names

    return Format(read, targets, has_columns=True, open=open_table)
