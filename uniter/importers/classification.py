"""Any table with an image, a text, and one label, several labels or a number in each row."""

import pyarrow as pa

from uniter.data.tables import Column
from uniter.importers.format import Example
from uniter.importers.plain_tables import IMAGE, optional, table_format
from uniter.importers.record import Record

COLUMNS = [
    IMAGE,
    Column("text", ("caption", "sentence", "comment", "description", "title", "plot")),
    optional("id"),
]
LABEL = optional("label", "class", "category", "target")
LABELS = optional("labels", "label", "classes", "categories", "tags", "genres")
VALUE = optional("value", "score", "rating", "target", "label")


def with_label(row: Record) -> Example:
    return _inputs(row) | {"label": row.text("label") if row.has("label") else None}


def with_labels(row: Record) -> Example:
    """An empty cell means that no label applies. Only a missing one leaves the row unlabelled."""
    if "labels" not in row.values:
        return _inputs(row)
    labels = row.texts("labels")
    if labels == [row["labels"]] and {",", ";"} & set(labels[0]):
        raise row.error(
            f"{labels[0]!r} could be one label or several. Put | between labels, or write a "
            "JSON list."
        )
    return _inputs(row) | {"labels": list(dict.fromkeys(labels))}


def with_value(row: Record) -> Example:
    return _inputs(row) | {"value": row.number("value") if row.has("value") else None}


def _inputs(row: Record) -> Example:
    return {"images": [row.text("image")], "text": row.text("text")}


SINGLE_LABEL = table_format([*COLUMNS, LABEL], with_label, label=pa.string())
MULTI_LABEL = table_format([*COLUMNS, LABELS], with_labels, labels=pa.list_(pa.string()))
REGRESSION = table_format([*COLUMNS, VALUE], with_value, value=pa.float64())
