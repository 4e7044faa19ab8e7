"""One label, several labels or a number, for each pair of text and image."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow.compute as pc
import torch.nn.functional as F
from torch import Tensor

from uniter.batch import Layout, ranges, starts_of
from uniter.data.example_data import ExampleData
from uniter.errors import UniterError
from uniter.metrics.classification import multi_label_scores, regression_scores, single_label_scores
from uniter.model.config import UniterConfig
from uniter.model.layers import mlp
from uniter.settings import Probability
from uniter.tasks.finetuning.fusion_head import Link
from uniter.tasks.finetuning.labels import label_fields, label_numbers
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.predictions import Prediction, named, write_json_lines
from uniter.tasks.finetuning.task import DownstreamTask, TaskSettings

LINKS: dict[str | None, Link] = {"regression": "identity", "multi_label_classification": "sigmoid"}


class UniterForClassification(UniterForTask):
    """Logits are [B, num_labels]. Labels follow `config.problem_type`: by default
    regression with one label, and else single-label classification.

    For "regression", `config.task` may hold the `mean` and `deviation` of the targets. The head
    then works in those units, and the logits come out in the targets' own.
    """

    head_modules = ("classifier",)

    def __init__(self, config: UniterConfig) -> None:
        if config.problem_type is None:
            single = len(config.labels) == 1
            config.problem_type = "regression" if single else "single_label_classification"
        self.link = LINKS.get(config.problem_type, "softmax")
        super().__init__(config)

    def build_head(self, config: UniterConfig) -> None:
        self.classifier = mlp(config, 2 * config.hidden_size, self.outputs)

    def head(self, pooled: Tensor) -> Tensor:
        return self.classifier(pooled)

    def arrange(self, outputs: Tensor, layout: Layout) -> Tensor:
        return outputs * self.settings.get("deviation", 1) + self.settings.get("mean", 0)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        match self.config.problem_type:
            case "regression":
                errors = logits - labels.reshape(logits.shape)
                return (errors / self.settings.get("deviation", 1)).square().mean(1)
            case "multi_label_classification":
                losses = F.binary_cross_entropy_with_logits(
                    logits, labels.float(), reduction="none"
                )
                return losses.sum(1)
            case _ if labels.ndim > 1:
                raise UniterError(
                    'For labels [B, n], set problem_type="multi_label_classification".'
                )
            case _:
                return F.cross_entropy(logits, labels, reduction="none")

    def summarise(self, logits: Tensor) -> Tensor:
        match self.config.problem_type:
            case "regression":
                return logits
            case "multi_label_classification":
                return logits.sigmoid()
            case _:
                return logits.softmax(1)


class Classification(DownstreamTask):
    model_class: ClassVar[type[UniterForTask]] = UniterForClassification
    label_column = "label"
    metrics = dict.fromkeys(["accuracy", "macro_f1", "weighted_f1", "micro_f1"], 1)

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        names = sorted(pc.unique(data.column("label", rows)).to_pylist())
        if len(names) < 2:
            raise UniterError(f"All training examples in {data.path} have the label {names[0]!r}.")
        return label_fields(names) | {"problem_type": "single_label_classification"}

    def labels(self, examples: np.ndarray) -> np.ndarray:
        return self._numbers[examples]

    def label_sets(self, examples: np.ndarray) -> list[list[str]]:
        return [[label] for label in self.values("label", examples)]

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        return single_label_scores(self.values("label", examples), self.predicted(outputs))

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        columns = self.values("id", examples), self.predicted(outputs), outputs.max(1).tolist()
        rows = ({"id": i, "label": label, "score": p} for i, label, p in zip(*columns, strict=True))
        return write_json_lines(folder / "predictions.jsonl", rows)

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        return named("label", self.label_names, outputs, top)

    def predicted(self, outputs: np.ndarray) -> list[str]:
        return [self.label_names[number] for number in outputs.argmax(1)]

    @cached_property
    def _numbers(self) -> np.ndarray:
        labels = self.corpus.column("label")
        return label_numbers(self.corpus, labels, self.label_names, np.arange(len(labels)))


class MultiLabelSettings(TaskSettings):
    threshold: Probability = 0.5


class MultiLabel(DownstreamTask):
    Settings = MultiLabelSettings
    model_class = UniterForClassification
    label_column = "labels"
    metrics = dict.fromkeys(["micro_f1", "macro_f1", "weighted_f1", "samples_f1"], 1)

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        names = sorted(pc.unique(data.column("labels", rows).flatten()).to_pylist())
        if not names:
            raise UniterError(f"The labels of all training examples in {data.path} are empty.")
        return label_fields(names) | {"problem_type": "multi_label_classification"}

    def labels(self, examples: np.ndarray) -> np.ndarray:
        starts, counts, numbers = self._numbers
        labels = np.zeros((len(examples), len(self.label_names)), np.float32)
        owners = np.arange(len(examples)).repeat(counts[examples])
        labels[owners, numbers[ranges(starts[examples], counts[examples])]] = 1
        return labels

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        return multi_label_scores(self.values("labels", examples), list(map(self._chosen, outputs)))

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        rows = (
            {"id": identifier, "labels": list(chosen), "scores": list(chosen.values())}
            for identifier, chosen in zip(
                self.values("id", examples), map(self._chosen, outputs), strict=True
            )
        )
        return write_json_lines(folder / "predictions.jsonl", rows)

    def label_sets(self, examples: np.ndarray) -> list[list[str]]:
        return self.values("labels", examples)

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        """All labels above the threshold, however many or few."""
        chosen = (Counter(self._chosen(row)).most_common() for row in outputs.numpy())
        return [[{"label": label, "score": score} for label, score in row] for row in chosen]

    def _chosen(self, probabilities: np.ndarray) -> dict[str, float]:
        chosen = np.flatnonzero(probabilities > self.settings.threshold)
        return {self.label_names[number]: float(probabilities[number]) for number in chosen}

    @cached_property
    def _numbers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        labels = self.corpus.column("labels")
        counts = np.asarray(labels.value_lengths(), np.int64)
        owners = np.arange(len(labels)).repeat(counts)
        numbers = label_numbers(self.corpus, labels.flatten(), self.label_names, owners)
        return starts_of(counts), counts, numbers


class Regression(DownstreamTask):
    model_class: ClassVar[type[UniterForTask]] = UniterForClassification
    label_column = "value"
    metrics = {"mae": -1, "rmse": -1, "correlation": 1}

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        values = data.column("value", rows).to_numpy()
        units = {"mean": float(values.mean()), "deviation": float(values.std()) or 1.0}
        return label_fields(["value"]) | {"problem_type": "regression", "task": units}

    def labels(self, examples: np.ndarray) -> np.ndarray:
        return self._values[examples]

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        return regression_scores(np.array(self.values("value", examples)), outputs[:, 0])

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        columns = self.values("id", examples), outputs[:, 0].tolist()
        rows = ({"id": i, "value": value} for i, value in zip(*columns, strict=True))
        return write_json_lines(folder / "predictions.jsonl", rows)

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        return [[{"value": value}] for value in outputs[:, 0].tolist()]

    @cached_property
    def _values(self) -> np.ndarray:
        return self.corpus.column("value").to_numpy().astype(np.float32)
