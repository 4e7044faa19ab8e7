"""Any table with an image, a text, and one label, several labels or a number in each row.

The formats for ready vectors have no image and no text.
"""

from dataclasses import replace

import pyarrow as pa

from uniter.data.tables import Column, Row
from uniter.importers.format import Example
from uniter.importers.plain_tables import IMAGE, optional, table_format

COLUMNS = [
    IMAGE,
    Column("text", ("caption", "sentence", "comment", "description", "title", "plot")),
    optional("id"),
]
WITHOUT_INPUTS = [optional("id"), optional("group")]
LABEL = optional("label", "class", "category", "target", "choice")
LABELS = optional("labels", "label", "classes", "categories", "tags", "genres", "choice")
VALUE = optional("value", "score", "rating", "target", "label")


def with_label(row: Row) -> Example:
    return _inputs(row) | {"label": row.single("label") if row.has("label") else None}


def with_labels(row: Row) -> Example:
    """An empty cell means that no label applies. Only a missing one leaves the row unlabelled."""
    if "labels" not in row.values:
        return _inputs(row)
    labels = row.tags("labels")
    if len(set(labels)) < len(labels) and set(labels) <= {"0", "1"}:
        raise row.error(
            "the labels are a row of zeros and ones. List the names of those that apply."
        )
    return _inputs(row) | {"labels": list(dict.fromkeys(labels))}


def with_value(row: Row) -> Example:
    return _inputs(row) | {"value": row.number("value") if row.has("value") else None}


def _inputs(row: Row) -> Example:
    if "image" in row.values or "text" in row.values:
        return {"images": [row.single("image")], "text": row.text("text")}
    # What --holdout, --exclude and split files would take for the image's name.
    names = [row.text(name) for name in ("group", "id") if name in row.values]
    return {"images": names[:1] or [str(row.line)], "text": ""}


SINGLE_LABEL = table_format([*COLUMNS, LABEL], with_label, label=pa.string())
MULTI_LABEL = table_format([*COLUMNS, LABELS], with_labels, labels=pa.list_(pa.string()))
REGRESSION = table_format([*COLUMNS, VALUE], with_value, value=pa.float64())
VECTOR_FORMATS = {
    f"vector-{name}": replace(
        table_format([*WITHOUT_INPUTS, label], example, **like.targets), needs_vectors=True
    )
    for name, label, example, like in (
        ("classification", LABEL, with_label, SINGLE_LABEL),
        ("multilabel", LABELS, with_labels, MULTI_LABEL),
        ("regression", VALUE, with_value, REGRESSION),
    )
}
