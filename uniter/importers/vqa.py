"""Any table with an image, a question and people's answers in each row."""

import pyarrow as pa

from uniter.data.tables import Column, Row
from uniter.importers.format import Example
from uniter.importers.plain_tables import IMAGE, optional, table_format

COLUMNS = [
    IMAGE,
    Column("question", ("text",)),
    optional("answers", "answer", "direct_answers"),
    optional("answer_type"),
    optional("id", "question_id", "qid"),
]


def example(row: Row) -> Example:
    return {
        "images": [row.single("image")],
        "text": row.text("question"),
        "answers": (row.has("answers") and row.texts("answers")) or None,
        "answer_type": row.text("answer_type") if row.has("answer_type") else None,
    }


FORMAT = table_format(COLUMNS, example, answers=pa.list_(pa.string()), answer_type=pa.string())
