"""Classification, multi-label classification and regression of a text with its image."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from uniter.batch import Layout
from uniter.config import Probability
from uniter.data.dataset import Dataset
from uniter.data.example_data import ExampleData
from uniter.errors import UniterError
from uniter.fusion.base import Link
from uniter.metrics.scores import LabelCounts, regression_scores
from uniter.model.config import UniterConfig
from uniter.tasks.finetuning.labels import (
    LabelSettings,
    NamedLabels,
    TrueLabels,
    commonest_spellings,
    flatten,
    label_fields,
)
from uniter.tasks.finetuning.model import UniterForTask, binary_losses
from uniter.tasks.finetuning.predictions import LineSpool, named, write_json_lines
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.task import Prediction, Result, Runner

PREDICTIONS = "predictions.jsonl"
MAX_OUTPUTS = 2**23  # examples times labels, that an evaluation holds at a time
LINKS: dict[str | None, Link] = {"regression": "identity", "multi_label_classification": "sigmoid"}


class UniterForClassification(UniterForTask):
    """The encoder with an MLP whose logits are [B, num_labels].

    Labels follow `config.problem_type`: by default regression with one label, and else single-label
    classification. For "regression", `config.task` may hold the `mean` and `deviation` of the
    targets. The head then works in those units, and the logits come out in the targets' own.
    """

    head_modules = ("classifier",)

    def __init__(self, config: UniterConfig) -> None:
        if config.problem_type is None:
            single = len(config.labels) == 1
            config.problem_type = "regression" if single else "single_label_classification"
        self.link = LINKS.get(config.problem_type, "softmax")
        super().__init__(config)

    def arrange(self, outputs: Tensor, layout: Layout) -> Tensor:
        return outputs * self.settings.get("deviation", 1) + self.settings.get("mean", 0)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        match self.config.problem_type:
            case "regression":
                errors = logits - labels.reshape(logits.shape)
                return (errors / self.settings.get("deviation", 1)).square().mean(1)
            case "multi_label_classification":
                return binary_losses(logits, labels)
            case _ if labels.ndim > 1:
                raise UniterError(
                    'For labels [B, n], set problem_type="multi_label_classification".'
                )
            case _:
                return super().losses(logits, labels)

    def summarise(self, logits: Tensor) -> Tensor:
        match self.config.problem_type:
            case "regression":
                return logits
            case "multi_label_classification":
                return logits.sigmoid()
            case _:
                return logits.softmax(1)


class Labelling(NamedLabels):
    """The base of tasks that choose one label or several. It scores them by F1.

    A subclass turns outputs into choices in `chosen`, and into lines of predictions in `entries`.
    """

    model_class: ClassVar[type[UniterForTask]] = UniterForClassification
    label_column: ClassVar[str]

    @classmethod
    def find_labels(cls, settings: Any, data: Dataset, rows: np.ndarray) -> list[str]:
        key, spellings = cls.key_for(settings, data, rows), defaultdict[str, Counter[str]](Counter)
        labels, _ = flatten(data.column(cls.label_column, rows))
        for entry in pc.value_counts(labels).to_pylist():
            spellings[key(entry["values"])][entry["values"]] = entry["counts"]
        return sorted(commonest_spellings(spellings.values()))

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        """Return [examples, labels], true where a label is predicted."""
        raise NotImplementedError

    def entries(self, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yield each example's line in the file of predictions, but for its id."""
        raise NotImplementedError

    def label_sets(self, examples: np.ndarray) -> list[list[str]]:
        true = self._true
        spans = zip(true.starts[examples], true.counts[examples], strict=True)
        return [[true.names[n] for n in true.numbers[start:][:count]] for start, count in spans]

    def beyond_the_head(self) -> np.ndarray:
        owners = np.arange(len(self.corpus)).repeat(self._true.counts)
        is_unknown = self._true.numbers >= len(self.label_names)
        return np.bincount(owners[is_unknown], minlength=len(self.corpus)) > 0

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        counts = LabelCounts(len(self._true.names))
        self._count(counts, examples, outputs)
        return self._scores(counts)

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        return write_json_lines(folder / PREDICTIONS, self._lines(examples, outputs))

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        """Score a batch at a time, as all outputs together would be examples times labels.

        A subclass with its own `scores` or `write` is still given them all.
        """
        if (type(self).scores, type(self).write) != (Labelling.scores, Labelling.write):
            return super().evaluate(runner, scratch)
        corpus, counts = self.corpus, LabelCounts(len(self._true.names))
        labelled = self.labelled(corpus.data, corpus.rows)
        spool = LineSpool(scratch / PREDICTIONS) if scratch and runner.rank == 0 else None
        size = MAX_OUTPUTS // len(self.label_names)
        for examples, outputs in self.stream(runner, self.sequences, len(corpus), max_items=size):
            self._count(counts, examples[labelled[examples]], outputs[labelled[examples]])
            if spool:
                spool.add(self._lines(examples, outputs))

        def write(folder: Path) -> Path:
            if spool is None:
                raise UniterError(
                    "The predictions were not kept. Give `evaluate` a scratch folder."
                )
            return spool.write(folder / PREDICTIONS, corpus.rows.argsort())

        return Result(self._scores(counts) if counts.rows else {}, write)

    def _count(self, counts: LabelCounts, examples: np.ndarray, outputs: np.ndarray) -> None:
        chosen = self.chosen(outputs)
        for duplicate, first in self._true.duplicates:
            chosen[:, first] |= chosen[:, duplicate]
            chosen[:, duplicate] = False
        counts.add(*self._true.of(examples), chosen)

    def _scores(self, counts: LabelCounts) -> dict[str, float]:
        return counts.f1_scores()

    def _lines(self, examples: np.ndarray, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        pairs = zip(self._ids.take(examples).to_pylist(), self.entries(outputs), strict=True)
        return ({"id": identifier} | entry for identifier, entry in pairs)

    @cached_property
    def _targets(self) -> TrueLabels:
        """Return the true labels for training, and refuse any that the model lacks."""
        if unknown := self._true.names[len(self.label_names) :]:
            self.corpus.data.refuse(
                self.corpus.rows[self.beyond_the_head()],
                f"have a label that the model lacks, such as {unknown[0]!r}",
                f"Its labels are {', '.join(self.label_names[:20])}. Correct them.",
            )
        return self._true

    @cached_property
    def _ids(self) -> pa.Array:
        return self.corpus.column("id")

    @cached_property
    def _true(self) -> TrueLabels:
        return TrueLabels(self.corpus.column(self.label_column), self.label_names, self.key)


class Classification(Labelling):
    label_column = "label"
    title = "classification"
    metrics = dict.fromkeys(["accuracy", "macro_f1", "weighted_f1", "micro_f1"], 1)

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        if len(names := cls.find_labels(settings, data, rows)) < 2:
            raise UniterError(f"All training examples in {data.path} have the label {names[0]!r}.")
        return label_fields(names) | {"problem_type": "single_label_classification"}

    def labels(self, examples: np.ndarray) -> np.ndarray:
        return self._targets.of(examples)[1]

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)[:, None] == np.arange(outputs.shape[1])

    def entries(self, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        for label, score in zip(self.predicted(outputs), outputs.max(1).tolist(), strict=True):
            yield {"label": label, "score": score}

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        return named("label", self.label_names, outputs, top)

    def predicted(self, outputs: np.ndarray) -> list[str]:
        return [self.label_names[number] for number in outputs.argmax(1)]

    def _scores(self, counts: LabelCounts) -> dict[str, float]:
        """Add accuracy, which with one label to a row is the mean of the rows' F1."""
        scores = counts.f1_scores()
        return {"accuracy": scores.pop("samples_f1")} | scores


class MultiLabelSettings(LabelSettings):
    threshold: Probability = 0.5


class MultiLabel(Labelling):
    Settings = MultiLabelSettings
    label_column = "labels"
    title = "multi-label classification"
    metrics = dict.fromkeys(["micro_f1", "macro_f1", "weighted_f1", "samples_f1"], 1)

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        if not (names := cls.find_labels(settings, data, rows)):
            raise UniterError(f"The labels of all training examples in {data.path} are empty.")
        return label_fields(names) | {"problem_type": "multi_label_classification"}

    def labels(self, examples: np.ndarray) -> np.ndarray:
        labels = np.zeros((len(examples), len(self.label_names)), np.float32)
        labels[self._targets.of(examples)] = 1
        return labels

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        return outputs > self.settings.threshold

    def tune(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        """Choose the threshold of the best micro and macro F1 together. A tie goes to 0.5."""
        true = self.labels(examples) > 0

        def f1(threshold: float) -> float:
            chosen = outputs > threshold
            hits, sizes = 2 * (chosen & true).sum(0), chosen.sum(0) + true.sum(0)
            return hits.sum() / max(sizes.sum(), 1) + (hits / sizes.clip(min=1)).mean()

        return {"threshold": max((percent / 100 for percent in range(50, 4, -5)), key=f1)}

    def entries(self, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        for scores, is_chosen in zip(outputs, self.chosen(outputs), strict=True):
            labels = [self.label_names[number] for number in np.flatnonzero(is_chosen).tolist()]
            yield {"labels": labels, "scores": scores[is_chosen].tolist()}

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        """Return all labels above the threshold, however many or few."""
        pairs = (zip(*entry.values(), strict=True) for entry in self.entries(outputs.numpy()))
        best = (sorted(row, key=lambda pair: -pair[1]) for row in pairs)
        return [[{"label": label, "score": score} for label, score in row] for row in best]


class Regression(DownstreamTask):
    model_class: ClassVar[type[UniterForTask]] = UniterForClassification
    label_column = "value"
    title = "regression"
    metrics = {"mae": -1, "rmse": -1, "correlation": 1}

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        values = data.column("value", rows).to_numpy()
        units = {"mean": float(values.mean()), "deviation": float(values.std()) or 1.0}
        return label_fields(["value"]) | {"problem_type": "regression", "task": units}

    def labels(self, examples: np.ndarray) -> np.ndarray:
        return self._values[examples].astype(np.float32)

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        return regression_scores(self._values[examples], outputs[:, 0])

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        columns = self.values("id", examples), outputs[:, 0].tolist()
        rows = ({"id": i, "value": value} for i, value in zip(*columns, strict=True))
        return write_json_lines(folder / PREDICTIONS, rows)

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        return [[{"value": value}] for value in outputs[:, 0].tolist()]

    @cached_property
    def _values(self) -> np.ndarray:
        """Return [examples], with NaN where there is no label."""
        return self.corpus.column("value").to_numpy(zero_copy_only=False)
