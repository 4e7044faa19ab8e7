"""SNLI-VE, e-SNLI-VE, and any table with an image, a hypothesis and their relation in each row."""

import pyarrow as pa

from uniter.data.tables import Column, Row
from uniter.importers.format import Example
from uniter.importers.plain_tables import IMAGE_HEADINGS, optional, table_format

COLUMNS = [
    Column("image", ("Flickr30K_ID", "Flikr30kID", *IMAGE_HEADINGS)),
    Column("hypothesis", ("sentence2", "sentence", "text")),
    optional("label", "gold_label"),
    optional("id", "pairID"),
]
# SNLI has "-" where its annotators did not agree.
LABELS = {label: label for label in ("contradiction", "entailment", "neutral")} | {"-": None}


def example(row: Row) -> Example:
    return {
        "images": [row.single("image")],
        "text": row.text("hypothesis"),
        "label": row.choice("label", LABELS) if row.has("label") else None,
    }


FORMAT = table_format(COLUMNS, example, label=pa.string())
