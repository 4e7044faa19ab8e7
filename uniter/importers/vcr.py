"""Reads VCR, and any table with an image, a question, four answers and four rationales a row."""

import logging
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from uniter.data.annotations import read_object
from uniter.data.tables import Column, Row, Table, open_table
from uniter.errors import UniterError
from uniter.importers.format import (
    IMAGE_HEADINGS,
    STRINGS,
    Example,
    Format,
    Items,
    optional,
    read_rows,
)

logger = logging.getLogger(__name__)

CHOICES = 4
LAST_PERSON_TOKEN = 80

COLUMNS = [
    Column("image", ("img_fn", *IMAGE_HEADINGS)),
    Column("question", ("text",)),
    Column("answer_choices", ("answers",)),
    Column("rationale_choices", ("rationales",)),
    optional("answer_label"),
    optional("rationale_label"),
    optional("objects"),
    optional("metadata_fn"),
    optional("id", "annot_id", "question_id"),
]
LABELS = dict.fromkeys(["answer_label", "rationale_label"], pa.int8())
TEXTS = dict.fromkeys(["answer_choices", "rationale_choices"], STRINGS)


def read(table: Table, mapping: Mapping[str, str]) -> Items:
    folder = table.folder
    # The questions about an image follow each other.
    true_boxes = lru_cache(1)(partial(_true_boxes, folder))
    for row, names in read_rows(table, COLUMNS, mapping):
        example = names | _texts(row) | _labels(row) | {"images": [row.single("image")] * 2}
        if row.has("metadata_fn"):
            example["true_boxes"] = true_boxes(row.text("metadata_fn"))
            if example["true_boxes"] is None:
                yield f"Questions without true boxes, as {folder}/vcr1images lacks a sound file"
        yield example


def _texts(row: Row) -> Example:
    objects = row.texts("objects") if row.has("objects") else []

    def tag(index: Any) -> str:
        if not (isinstance(index, int) and 0 <= index < len(objects)):
            raise row.error(f"the tag {index!r} is none of the {len(objects)} objects. Correct it.")
        has_token = objects[index] == "person" and index <= LAST_PERSON_TOKEN
        return f"[person_{index}]" if has_token else objects[index]

    def text(name: str, value: Any) -> str:
        """Read plain text, or a list of words and of lists of object indices."""
        if isinstance(value, list):
            words = (map(tag, w) if isinstance(w, list) else str(w).split() for w in value)
            value = " ".join(chain.from_iterable(words))
        return row.checked_text(name, value)

    question = row.items("question") if row.is_list("question") else row["question"]
    example: Example = {"text": text("question", question)}
    for name in TEXTS:
        example[name] = [text(f"item in {name}", choice) for choice in row.items(name)]
        if len(example[name]) != CHOICES:
            raise row.error(
                f"there are {len(example[name])} {name}. Give {CHOICES}, as a JSON list or with | "
                "between them."
            )
    return example


def _labels(row: Row) -> Example:
    labels = {name: row.integer(name, maximum=CHOICES - 1) for name in LABELS if row.has(name)}
    if len(labels) == 1:
        raise row.error(f"only one of {' and '.join(LABELS)} is given. Give both, or neither.")
    return labels


def _true_boxes(folder: Path, name: str) -> list[list[float]] | None:
    for path in (folder / "vcr1images" / name, folder / name):
        if path.is_file():
            try:
                metadata = read_object(path)
                # The fifth number is the detector's score.
                return [metadata.checked_numbers("box", b, 5)[:4] for b in metadata.items("boxes")]
            except UniterError as error:
                logger.warning("No true boxes: %s", error)
    return None


FORMAT = Format(read, TEXTS | LABELS, has_columns=True, open=open_table)
