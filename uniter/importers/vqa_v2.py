"""The official VQA questions files, joined with their annotations files."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from uniter.errors import UniterError
from uniter.importers import vqa
from uniter.importers.format import Example, Format, split_in
from uniter.importers.json_arrays import first_key, read_array, read_value
from uniter.importers.record import Record

logger = logging.getLogger(__name__)

COCO_FOLDERS = {"train": "train2014", "val": "val2014", "test": "test2015", "test-dev": "test2015"}

# By question id: the answers, and their type.
_Answers = dict[str, tuple[tuple[str, ...], str | None]]


def read(first: Path, _: Mapping[str, str], *others: Path) -> Iterator[Example]:
    kinds = {path: first_key(path, ("questions", "annotations")) for path in (first, *others)}
    questions = [path for path, kind in kinds.items() if kind == "questions"]
    if not questions:
        raise UniterError(f"{first} holds only the answers. Give its questions file as well.")
    annotations = [path for path, kind in kinds.items() if kind == "annotations"]
    for path in filter(None, map(_annotations_beside, questions)):
        if not any(map(path.samefile, annotations)):
            logger.info("Reading the answers in %s.", path)
            annotations.append(path)
    answers = _read_answers(annotations)
    for path in questions:
        yield from _read_questions(path, answers)
    if answers:
        message = "The answers to %s questions fit no question that was given, such as %s."
        logger.warning(message, f"{len(answers):,}", next(iter(answers)))


def _annotations_beside(questions: Path) -> Path | None:
    name = questions.name.removesuffix(".gz").replace("OpenEnded_", "")
    name = name.replace("questions", "annotations")
    paths = (questions.with_name(name + suffix) for suffix in ("", ".gz"))
    return next((path for path in paths if "annotations" in name and path.is_file()), None)


def _read_answers(paths: Iterable[Path]) -> _Answers:
    answers: _Answers = {}
    for note in (note for path in paths for note in read_array(path, "annotations")):
        if (id_ := note.text("question_id")) in answers:
            raise note.error(f"question {id_} has answers already. Give them once.")
        given = tuple(map(_answer, note.records("answers")))
        answers[id_] = given, note.text("answer_type") if note.has("answer_type") else None
    return answers


def _answer(vote: Record) -> str:
    """Interned, as the millions of answers are mostly the same few thousand."""
    return "" if vote.is_empty("answer") else sys.intern(vote.text("answer"))


def _read_questions(path: Path, answers: _Answers) -> Iterator[Example]:
    """Takes the answers that it uses out of `answers`."""
    split_of_file = _split(str(read_value(path, "data_subtype"))) or _split(path.name)
    for question in read_array(path, "questions"):
        split = _split(question.text("split")) if question.has("split") else split_of_file
        prefix = f"COCO_{COCO_FOLDERS[split]}_" if split else ""
        given, kind = answers.pop(id_ := question.text("question_id"), ((), None))
        yield {
            "id": id_,
            "text": question.text("question"),
            "images": [f"{prefix}{question.integer('image_id'):012d}.jpg"],
            "split": split or "train",
            "answers": given or None,
            "answer_type": kind,
        }


def _split(name: str) -> str | None:
    return "test-dev" if "test-dev" in name else split_in(name)


FORMAT = Format(read, vqa.FORMAT.targets, joins_sources=True)
