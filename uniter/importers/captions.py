"""Any table with an image and a caption in each row."""

from uniter.data.tables import Column
from uniter.importers.format import Example
from uniter.importers.plain_tables import IMAGE, optional, table_format
from uniter.importers.record import Record

COLUMNS = [
    IMAGE,
    Column("caption", ("text", "sentence", "comment", "description", "title")),
    optional("id", "caption_id"),
]


def example(row: Record) -> Example:
    return {"images": [row.text("image")], "text": row.text("caption")}


FORMAT = table_format(COLUMNS, example)
