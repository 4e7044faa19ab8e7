"""Reads questions and people's answers, from any table or from the official VQA files."""

import logging
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from uniter.data.annotations import Flaws, Record, SourceError, first_key, read_array, read_value
from uniter.data.tables import Column, Row
from uniter.errors import UniterError
from uniter.importers.format import (
    IMAGE,
    STRINGS,
    Example,
    Format,
    Items,
    flawed_records,
    optional,
    split_in,
    table_format,
)

logger = logging.getLogger(__name__)

COLUMNS = [
    IMAGE,
    Column("question", ("text",)),
    optional("answers", "answer", "direct_answers"),
    optional("answer_type"),
    optional("id", "question_id", "qid"),
]
COCO_FOLDERS = {"train": "train2014", "val": "val2014", "test": "test2015", "test-dev": "test2015"}
ABSTRACT_SCENES = "abstract_v002"

# By question id: the answers, and their type.
_Answers = dict[str, tuple[tuple[str, ...], str | None]]


def example(row: Row) -> Example:
    return {
        "images": [row.single("image")],
        "text": row.text("question"),
        "answers": (row.has("answers") and row.texts("answers")) or None,
        "answer_type": row.text("answer_type") if row.has("answer_type") else None,
    }


def read_official(first: Path, _: Mapping[str, str], *others: Path) -> Items:
    """Read the questions files, joined with the annotations files among or beside them."""
    kinds = {path: first_key(path, ("questions", "annotations")) for path in (first, *others)}
    questions = [path for path, kind in kinds.items() if kind == "questions"]
    if not questions:
        raise UniterError(f"{first} holds only the answers. Give its questions file as well.")
    annotations = [path for path, kind in kinds.items() if kind == "annotations"]
    for path in filter(None, map(_annotations_beside, questions)):
        if not any(map(path.samefile, annotations)):
            logger.info("Reading the answers in %s.", path)
            annotations.append(path)
    answers: _Answers = {}
    for path in annotations:
        yield from _read_answers(path, answers)
    for path in questions:
        yield from _read_questions(path, answers)
    if answers:
        message = "The answers to %s questions fit no question that was given, such as %s."
        logger.warning(message, f"{len(answers):,}", next(iter(answers)))


def _annotations_beside(questions: Path) -> Path | None:
    name = re.sub("OpenEnded_|MultipleChoice_", "", questions.name.removesuffix(".gz"))
    name = name.replace("questions", "annotations")
    paths = (questions.with_name(name + suffix) for suffix in ("", ".gz"))
    return next((path for path in paths if "annotations" in name and path.is_file()), None)


def _read_answers(path: Path, answers: _Answers) -> Items:
    """Add a file's answers to `answers`, and return a note for each flawed one."""
    flaws = Flaws(path)
    for annotation in read_array(path, "annotations"):
        with flaws:
            votes = tuple(map(_answer, annotation.records("answers")))
            kind = annotation.text("answer_type") if annotation.has("answer_type") else None
            id_ = annotation.text("question_id")
            if answers.setdefault(id_, (votes, kind)) != (votes, kind):
                raise SourceError(
                    f"{annotation.place}: question {id_} has answers already, which differ. "
                    "Import each data set to its own folder."
                )
    return ["Annotations left out because they are flawed"] * flaws.report()


def _answer(vote: Record) -> str:
    # The millions of answers are mostly the same few thousand.
    return "" if vote.is_empty("answer") else sys.intern(vote.text("answer"))


def _read_questions(path: Path, answers: _Answers) -> Items:
    """Yield a file's examples, and take their answers out of `answers`."""
    subtype = read_value(path, "data_subtype")
    split_of_file = _split(str(subtype)) or _split(path.name)
    # Looking for a key that a file lacks costs a pass over all of it.
    data_type = subtype and read_value(path, "data_type")
    is_abstract = ABSTRACT_SCENES in str(data_type or path.name)
    flaws = Flaws(path)
    for question in read_array(path, "questions"):
        with flaws:
            split = _split(question.text("split")) if question.has("split") else split_of_file
            votes, kind = answers.pop(id_ := question.text("question_id"), ((), None))
            yield {
                "id": id_,
                "text": question.text("question"),
                "images": [_image_name(question.integer("image_id"), split, is_abstract)],
                "split": split or "train",
                "answers": votes or None,
                "answer_type": kind,
            }
    yield from flawed_records(flaws)


def _image_name(number: int, split: str | None, is_abstract: bool) -> str:
    if is_abstract:
        # The balanced scenes of 2017 have 2015 in their names too.
        prefix = f"{ABSTRACT_SCENES}_{split.removesuffix('-dev')}2015_" if split else ""
        return f"{prefix}{number:012d}.png"
    prefix = f"COCO_{COCO_FOLDERS[split]}_" if split else ""
    return f"{prefix}{number:012d}.jpg"


def _split(name: str) -> str | None:
    return "test-dev" if "test-dev" in name else split_in(name)


FORMAT = table_format(COLUMNS, example, answers=STRINGS, answer_type=pa.string())
OFFICIAL = Format(read_official, FORMAT.targets, joins_sources=True)
