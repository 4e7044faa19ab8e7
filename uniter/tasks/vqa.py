"""Visual question answering: soft scores over a vocabulary of answers."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import starmap
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from transformers import AutoModelForVisualQuestionAnswering

from uniter.batch import ranges, starts_of
from uniter.config import Location
from uniter.data.dataset import Dataset
from uniter.data.example_data import ExampleData
from uniter.errors import UniterError
from uniter.files import write_json
from uniter.metrics.answers import answer_key, normalise_answer, vote_score, vqa_accuracy
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.tasks.finetuning.labels import (
    Key,
    NamedLabels,
    commonest_spellings,
    label_fields,
    read_label_names,
)
from uniter.tasks.finetuning.model import UniterForTask, binary_losses
from uniter.tasks.finetuning.predictions import named, number_or_text
from uniter.tasks.task import Prediction, Result, Runner, TaskSettings

logger = logging.getLogger(__name__)

MIN_COVERAGE = 0.8  # of the training questions, below which the vocabulary gets a warning
OFFICIAL_COUNT = 9  # the benchmark keeps an answer that is the best one of this many questions
BENCHMARK_IMAGE = r"(^|/)(COCO_[a-z]+\d{4}_|abstract_v002_|VizWiz_|000000\d{6}\.)"
BENCHMARK_TYPES = {"yes/no", "number", "other", "unanswerable"}
SAMPLE_QUESTIONS = 1000  # from which a benchmark is recognised
ROWS_PER_CHUNK = 8192
KEYS: dict[str, Key] = {
    "official": cache(normalise_answer),
    "careful": cache(answer_key),
    "exact": str,
}


class UniterForVisualQuestionAnswering(UniterForTask):
    """The encoder with an MLP over answers.

    Logits are [B, answers]. Labels are scores from 0 to 1 of that shape, or answers' numbers [B].
    """

    head_modules = ("vqa_output",)

    def __init__(self, config: UniterConfig) -> None:
        self.link = "softmax" if (config.task or {}).get("loss") == "softmax" else "sigmoid"
        super().__init__(config)

    @classmethod
    def original_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        assert checkpoint.file
        names = checkpoint.file.with_name("ans2label.json")
        count = len(checkpoint.tensors.get("vqa_output.3.bias", ()))
        if names.is_file():
            return label_fields(read_label_names(names))
        return label_fields([f"LABEL_{i}" for i in range(count)])

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim == 1:
            # Unlike `one_hot`, this refuses a wrong number without reading it on the host.
            labels = torch.zeros_like(logits).scatter(1, labels[:, None].long(), 1.0)
        return (super().losses if self.link == "softmax" else binary_losses)(logits, labels.float())

    def summarise(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)


class VqaSettings(TaskSettings):
    """The keys of VQA. `spelling` says how answers are compared, except on a benchmark's data.

    It is None in a model that does not record it, which learned by the official rule.
    """

    answers: Location | None = None
    min_answer_count: PositiveInt | None = None
    loss: Literal["binary", "softmax"] = "binary"
    spelling: Literal["careful", "official", "exact"] | None = None


class Vqa(NamedLabels):
    """VQA on the `answers` that people gave, or on ready targets in `answer_scores`."""

    Settings = VqaSettings
    model_class = UniterForVisualQuestionAnswering
    label_column = "answers"
    texts_describe_images = False
    title, pipeline_tag = "visual question answering", "visual-question-answering"
    example_call = '"photo.jpg", "What is on the table?"'

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.label_names[0] == "LABEL_0":
            raise UniterError(
                f"{self.config.name_or_path} does not say what its answers are. "
                "Put the ans2label.json of its run beside it."
            )
        if self.settings.answers and read_label_names(self.settings.answers) != self.label_names:
            raise UniterError(
                f"{self.settings.answers} is not the list of answers, in the order, that "
                f"{self.config.name_or_path} learned. Drop it, or set model.new_head=true."
            )

    @classmethod
    def key_for(cls, settings: VqaSettings, data: Dataset, rows: np.ndarray) -> Key:
        return KEYS["official" if is_benchmark(data, rows) else settings.spelling or "official"]

    @classmethod
    def with_defaults(
        cls, settings: VqaSettings, data: ExampleData, rows: np.ndarray, stored: dict[str, Any]
    ) -> VqaSettings:
        """Leave out rare answers by default only on a benchmark's data."""
        min_count = settings.min_answer_count or (OFFICIAL_COUNT if is_benchmark(data, rows) else 1)
        settings = settings.model_copy(update={"min_answer_count": min_count})
        return super().with_defaults(settings, data, rows, stored)

    @classmethod
    def find_labels(cls, settings: VqaSettings, data: Dataset, rows: np.ndarray) -> list[str]:
        """Return the answers that are often a question's best, in their commonest spellings."""
        if settings.answers:
            return read_label_names(settings.answers)
        key = cls.key_for(settings, data, rows)
        best, spellings = Counter[str](), defaultdict[str, Counter[str]](Counter)
        for answers, scores in _scored_answers(data, rows, key):
            if scores:
                best[top := max(scores, key=scores.__getitem__)] += 1
                spellings[top].update(answer for answer in answers if key(answer) == top)
        min_count = settings.min_answer_count or OFFICIAL_COUNT
        kept = [answer for answer, count in best.most_common() if count >= min_count]
        coverage = sum(best[answer] for answer in kept) / len(rows)
        logger.info("%d answers cover %.1f%% of the training questions", len(kept), 100 * coverage)
        if coverage < MIN_COVERAGE and len(kept) < len(best):
            logger.warning(
                "The model can never give the other %d answers, which occur fewer than %d times. "
                "To keep them, set task.min_answer_count=1.",
                len(best) - len(kept),
                min_count,
            )
        return commonest_spellings(spellings[answer] for answer in kept)

    @classmethod
    def new_head_fields(
        cls, settings: VqaSettings, data: ExampleData, rows: np.ndarray
    ) -> dict[str, Any]:
        names = cls.find_labels(settings, data, rows)
        if len(names) < 2 and not settings.answers:
            min_count = settings.min_answer_count or OFFICIAL_COUNT
            raise UniterError(
                f"Fewer than two answers occur {min_count} times in {data.path}. "
                "Lower task.min_answer_count."
                if min_count > 1
                else f"The training questions in {data.path} all have one answer. Add others."
            )
        return label_fields(names)

    @classmethod
    def new_labels(
        cls, settings: VqaSettings, data: ExampleData, rows: np.ndarray, known: list[str]
    ) -> list[str]:
        """Add none to a ready vocabulary, or to a head whose answers have no names."""
        is_fixed = settings.answers or known[0] == "LABEL_0"
        return [] if is_fixed else super().new_labels(settings, data, rows, known)

    def labels(self, examples: np.ndarray) -> np.ndarray:
        starts, counts, numbers, scores = self._targets
        places = ranges(starts[examples], counts[examples])
        labels = np.zeros((len(examples), len(self.label_names)), np.float32)
        labels[np.arange(len(examples)).repeat(counts[examples]), numbers[places]] = scores[places]
        return labels

    def label_sets(self, examples: np.ndarray) -> list[list[str]]:
        scored = _scored_answers(self.corpus.data, self.corpus.rows[examples], self.key)
        best = (sorted(scores, key=scores.__getitem__, reverse=True)[:1] for _, scores in scored)
        return [[self.names_by_key.get(key, key) for key in keys] for keys in best]

    def beyond_the_head(self) -> np.ndarray:
        return self._targets[1] == 0

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        columns = (
            self.values(name, examples) for name in ("answers", "answer_scores", "answer_type")
        )
        accuracies = defaultdict(list)
        for [number], answers, ready, kind in zip(outputs, *columns, strict=True):
            answer = self.label_names[number]
            if ready is None and self.key is KEYS["official"]:
                accuracy = vqa_accuracy(answer, answers)
            else:
                accuracy = _answer_scores(answers, ready, self.key).get(self.key(answer), 0.0)
            for name in ["accuracy", *([f"accuracy ({kind})"] if kind else [])]:
                accuracies[name].append(accuracy)
        return {name: fmean(values) for name, values in sorted(accuracies.items())}

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        result, data, rows = super().evaluate(runner, scratch), self.corpus.data, self.corpus.rows
        if result.scores and not (self.settings.spelling or is_benchmark(data, rows)):
            logger.warning(
                "This model learned by VQA's official rule, under which B+ is B- and -5 is 5, and "
                "is scored by it. A run that starts from it learns such answers apart."
            )
        return result

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        answers = [
            {"question_id": number_or_text(identifier), "answer": self.label_names[number]}
            for identifier, [number] in zip(self.values("id", examples), outputs, strict=True)
        ]
        write_json(folder / "submission.json", answers)
        return folder / "submission.json"

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        logits = model(**inputs).logits
        scores = logits.softmax(1) if model.link == "softmax" else logits.double().sigmoid()
        return named("answer", self.label_names, scores, top)

    @cached_property
    def _targets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each example's start and count, then all answers' numbers and scores."""
        numbers = defaultdict(list)
        for number, name in enumerate(self.label_names):
            numbers[self.key(name)].append(number)
        counts, pairs = [], []
        for _, scores in _scored_answers(self.corpus.data, self.corpus.rows, self.key):
            targets = [(n, score) for key, score in scores.items() for n in numbers.get(key, ())]
            counts.append(len(targets))
            pairs += targets
        labels, values = np.array(pairs).reshape(-1, 2).T
        return starts_of(np.array(counts)), np.array(counts), labels.astype(np.int64), values


def is_benchmark(data: Dataset, rows: np.ndarray) -> bool:
    """Tell whether these are the questions of VQA or VizWiz, or the original's ready targets."""
    if "answer_scores" in data.columns:
        return True
    sample = rows[:: len(rows) // SAMPLE_QUESTIONS + 1]
    names = "id", "images", "answers", "answer_type"
    questions = zip(*(data.column(name, sample).to_pylist() for name in names), strict=True)
    return sum(starmap(_is_official, questions)) > len(sample) / 2


def _is_official(id_: str, images: list[str], answers: list[str] | None, kind: str | None) -> bool:
    """Look for three of four signs: a user's table may have two, and a copy may lose one."""
    image = "".join(images[:1])
    number = re.search(r"([1-9]\d*)(\.\w+)?$", image)
    signs = [
        len(answers or ()) == 10,
        kind in BENCHMARK_TYPES,
        re.search(BENCHMARK_IMAGE, image),
        # VQA numbers a question after its image. VizWiz has no ids.
        "VizWiz_" in image or (number and re.fullmatch(rf"{number[1]}(\d|\d{{3}})", id_)),
    ]
    return sum(map(bool, signs)) >= 3


def _scored_answers(
    data: Dataset, rows: np.ndarray, key: Key
) -> Iterator[tuple[list[str], dict[str, float]]]:
    columns = [data.column(name, rows) for name in ("answers", "answer_scores")]
    for start in range(0, len(rows), ROWS_PER_CHUNK):
        chunks = (column.slice(start, ROWS_PER_CHUNK).to_pylist() for column in columns)
        for answers, ready in zip(*chunks, strict=True):
            yield answers, _answer_scores(answers or [], ready, key)


def _answer_scores(answers: list[str], ready: list[float] | None, key: Key) -> dict[str, float]:
    """Return the target of each answer, by its key."""
    if ready is not None:
        return dict(zip(map(key, answers), ready, strict=True))
    votes = Counter(map(key, answers))
    return {answer: vote_score(count, len(answers)) for answer, count in votes.items()}


AutoModelForVisualQuestionAnswering.register(UniterConfig, UniterForVisualQuestionAnswering)
