"""The base of every downstream task, and the plan that feeds one to the training loop."""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from uniter.data.example_data import ExampleData
from uniter.data.packing import GlobalBatch, Packer, Step
from uniter.data.plan import PairStream
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.task import SWEEP_SEQUENCES, Prediction, Result, Runner, Task

logger = logging.getLogger(__name__)


class DownstreamTask(Task):
    """A task that a model is finetuned for.

    A subclass sets `model_class` and `label_column`, and defines `labels`, `scores` and `write`.
    `outputs` is always what the model's `summarise` kept, flattened to a row for each example.

    Attributes:
        metrics: the scores that may pick the best checkpoint, the default first, with 1 where
            higher is better and -1 where lower is.
        needs_encoder: whether ready vectors alone cannot do the task.
        texts_describe_images: whether they may, so that a probe can use their similarity.
        structure: the settings that decide the head's shape, and so must match a kept head's.
    """

    model_class: ClassVar[type[UniterForTask]]
    metrics: ClassVar[dict[str, int]] = {"accuracy": 1}
    needs_encoder: ClassVar[bool] = False
    texts_describe_images: ClassVar[bool] = True
    structure: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        # Without MRC's head, a store may have any number of classes.
        return cls.model_class.adapt(checkpoint).without("region_classifier")

    @classmethod
    def with_defaults(
        cls, settings: Any, data: ExampleData, rows: np.ndarray, stored: dict[str, Any]
    ) -> Any:
        """Return the settings with defaults from the training rows, or a kept head's `stored`."""
        return settings

    @classmethod
    def new_labels(
        cls, settings: Any, data: ExampleData, rows: np.ndarray, known: list[str]
    ) -> list[str]:
        """Return the labels that a head with the `known` ones must gain to learn these rows."""
        return []

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        """Return the config fields, such as label names, of a new head for these training rows.

        They are saved with the model, whose `build_head` finds them in its config.
        """
        return {}

    @classmethod
    def training_rows(cls, data: ExampleData, splits: list[str]) -> np.ndarray:
        """Return the rows of these splits that have a label, and warn of the others."""
        rows = data.rows(splits)
        labelled = cls.labelled(data, rows)
        if not labelled.any():
            raise UniterError(
                f"No example in {' or '.join(splits)} of {data.path} has {cls.label_column}. "
                "Import the examples with their labels, in one of the task's formats."
            )
        if not labelled.all():
            logger.warning("%d training examples have no label and are left out", (~labelled).sum())
        return rows[labelled]

    def labels(self, examples: np.ndarray) -> np.ndarray:
        """Return the training targets [examples, ...], as the model's `losses` takes them."""
        raise NotImplementedError

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """Return the scores of these labelled examples by name, including all of `metrics`."""
        raise NotImplementedError

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        """Write all predictions into `folder`, and return the file. Examples are in table order."""
        raise NotImplementedError

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        outputs = model.summarise(model(**inputs).logits).reshape(len(examples), -1)
        return self.answers(examples, outputs.cpu(), top)

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        """Return what a `Predictor` gives for each example: at most `top` dicts, the best first."""
        return [[{"output": row}] for row in outputs.tolist()]

    def tune(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        """Return settings, such as a threshold, that suit a probe's `outputs` on held-out rows."""
        return {}

    def label_sets(self, examples: np.ndarray) -> list[list[str]]:
        """Return the label names of each example, by which an analysis groups them."""
        return [["all"]] * len(examples)

    def begin(self, examples_per_step: int) -> None:
        """Check the training corpus, or prepare for its steps. It is called once, before them."""

    def global_batch(self, examples: np.ndarray, rng: np.random.Generator) -> GlobalBatch:
        """Return a training step's sequences and labels. Draw anything random from `rng` alone."""
        return GlobalBatch.per_example(self.sequences(examples), self.labels(examples))

    def step(self, examples: np.ndarray, rng: np.random.Generator, packer: Packer) -> Step:
        """Load a training step. Override it to choose the step with the model's help."""
        return packer.load(self.global_batch(examples, rng))

    def loss_weight(self, examples_per_step: int) -> float:
        """Return what the mean loss of a step is multiplied by."""
        return 1.0

    def longest(self) -> tuple[int, int]:
        """Return the most text tokens, and the most regions, of any sequence of `global_batch`."""
        return self.corpus.longest()

    def for_validation(self) -> Self:
        """Return the task to score during training, on a sample if the whole takes too long."""
        return self

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        examples = self.corpus.rows.argsort()
        outputs = self.sweep(runner, self.sequences, len(self.corpus))[examples]
        labelled = self.labelled(self.corpus.data, self.corpus.rows[examples])
        scores = self.scores(examples[labelled], outputs[labelled]) if labelled.any() else {}
        return Result(scores, lambda folder: self.write(examples, outputs, folder))

    def sweep(
        self,
        runner: Runner,
        sequences: Callable[[np.ndarray], Sequences],
        count: int,
        head: str = "",
    ) -> np.ndarray:
        """Return the outputs [count, ...] of items 0 to `count`, whose `sequences` are given."""
        parts = self.stream(runner, sequences, count, head)
        return np.concatenate([outputs for _, outputs in parts])

    def stream(
        self,
        runner: Runner,
        sequences: Callable[[np.ndarray], Sequences],
        count: int,
        head: str = "",
        max_items: int | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `sweep` in order, as numbers and outputs. `head` picks another of the model's."""

        def batch_of(numbers: np.ndarray) -> GlobalBatch:
            return GlobalBatch.per_example(sequences(numbers), numbers)

        packer = Packer(self.settings.name, {head: 1.0}, self.sharding)
        size = SWEEP_SEQUENCES * self.sharding.ranks // len(sequences(np.arange(1)).lengths)
        for part in runner.stream(packer, batch_of, count, min(size, max_items or size)):
            if "is_nan" in part and part["is_nan"].any():
                first = sequences(part["example"][part["is_nan"]][:1]).names()[0]["id"]
                raise UniterError(
                    f"The model gives NaN for the example {first!r} of {self.corpus.data}. "
                    "Use the precision fp32, or an earlier checkpoint."
                )
            order = part["example"].argsort()
            yield part["example"][order], part["output"][order]

    @cached_property
    def label_names(self) -> list[str]:
        return self.config.labels


class FinetuningPlan:
    """The `TrainingPlan` of a downstream task, which is open on each of two splits."""

    def __init__(
        self,
        train: DownstreamTask,
        validation: DownstreamTask | None,
        examples_per_step: int,
        seed: int,
    ) -> None:
        self.train, self.validation = train, validation and validation.for_validation()
        self._size, self._seed = examples_per_step, seed
        self.stream = PairStream(train.corpus, mismatch=0, seed=[seed])
        self._name = train.settings.name
        self._metric = train.settings.metric or next(iter(train.metrics))
        if self._metric not in train.metrics:
            raise UniterError(f"task.metric must be one of {', '.join(train.metrics)}.")
        if validation and not train.labelled(validation.corpus.data, validation.corpus.rows).any():
            raise UniterError(
                f"The validation split of {validation.corpus.data} has no labels. "
                "Name another data.validation_split, or null."
            )
        train.begin(examples_per_step)
        weights = {self._name: train.loss_weight(examples_per_step)}
        self.packer = Packer("train", weights, train.sharding)
        self.packer.fix_shapes(
            lambda number: train.global_batch(*self._draw(number)), train.longest()
        )

    def step(self, number: int) -> Step:
        return self.train.step(*self._draw(number), self.packer)

    def validate(self, runner: Runner) -> dict[str, float]:
        scores = self.validation.evaluate(runner).scores if self.validation else {}
        return {f"{self._name}/{name}": value for name, value in scores.items()}

    def validation_score(self, scores: dict[str, float]) -> float | None:
        sign = self.train.metrics[self._metric]
        return sign * scores[f"{self._name}/{self._metric}"] if scores else None

    def rng(self, number: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, 4, number])

    def _draw(self, number: int) -> tuple[np.ndarray, np.random.Generator]:
        return self.stream.step(number, self._size).examples, self.rng(number)
