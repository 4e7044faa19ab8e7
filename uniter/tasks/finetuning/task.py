"""The base of every downstream task: examples to sequences, and outputs to scores and files."""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from uniter.data.example_data import ExampleData
from uniter.data.packing import GlobalBatch
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.predictions import Prediction
from uniter.tasks.steps import SWEEP_SEQUENCES, Packer, Runner, Step
from uniter.tasks.task import Result, Task

logger = logging.getLogger(__name__)


class DownstreamTask(Task):
    """A task that a model is finetuned for. A subclass defines `labels`, `scores` and `write`.

    Attributes:
        metrics: those that may pick the best checkpoint, the default first, with 1 where higher is
            better and -1 where lower is.
        needs_encoder: whether ready vectors alone cannot do the task.
        structure: the settings that decide the head's shape.
    """

    model_class: ClassVar[type[UniterForTask]]
    metrics: ClassVar[dict[str, int]] = {"accuracy": 1}
    needs_encoder: ClassVar[bool] = False
    structure: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        # Without MRC's head, a store may have any number of classes.
        return cls.model_class.adapt(checkpoint).without("region_classifier")

    @classmethod
    def with_defaults(
        cls, settings: Any, data: ExampleData, rows: np.ndarray, stored: dict[str, Any]
    ) -> Any:
        """Fill in the settings that depend on the data, or on the kept head's `stored` ones."""
        return settings

    @classmethod
    def new_labels(
        cls, settings: Any, data: ExampleData, rows: np.ndarray, known: list[str]
    ) -> list[str]:
        """Return the labels that a head with the `known` ones must gain to learn these rows."""
        return []

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        """The config fields, such as label names, of a head that is to learn these rows."""
        return {}

    @classmethod
    def training_rows(cls, data: ExampleData, splits: list[str]) -> np.ndarray:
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
        """[examples, ...], as the model's `losses` takes them."""
        raise NotImplementedError

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """For labelled examples, and their rows of the model's `summarise`."""
        raise NotImplementedError

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        """For all examples, in the table's order. Returns the file."""
        raise NotImplementedError

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        outputs = model.summarise(model(**inputs).logits).reshape(len(examples), -1)
        return self.answers(examples, outputs.cpu(), top)

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        """`predict`, for a task that needs no more than its rows of the model's `summarise`."""
        return [[{"output": row}] for row in outputs.tolist()]

    def label_sets(self, examples: np.ndarray) -> list[list[str]]:
        """For analyses that go by label: the labels of each of these labelled examples."""
        return [["all"]] * len(examples)

    def begin(self, examples_per_step: int) -> None:
        """Called before training, for a task whose steps need more than one kind of pack."""

    def global_batch(self, examples: np.ndarray, rng: np.random.Generator) -> GlobalBatch:
        """A training step."""
        return GlobalBatch.per_example(self.sequences(examples), self.labels(examples))

    def step(self, examples: np.ndarray, rng: np.random.Generator, packer: Packer) -> Step:
        return packer.load(self.global_batch(examples, rng))

    def loss_weight(self, examples_per_step: int) -> float:
        """What the mean loss is multiplied by."""
        return 1.0

    def longest(self) -> tuple[int, int]:
        """The most text tokens, and the most regions, of a training sequence."""
        return int(self.corpus.text_lengths.max()), int(self.corpus.region_counts.max())

    def for_validation(self) -> Self:
        """The task to score during training, if the whole would take too long."""
        return self

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        examples = self.corpus.rows.argsort()
        outputs = self.sweep(runner, self.sequences, len(self.corpus))[examples]
        known = self.labelled(self.corpus.data, self.corpus.rows[examples])
        scores = self.scores(examples[known], outputs[known]) if known.any() else {}
        return Result(scores, lambda folder: self.write(examples, outputs, folder))

    def sweep(
        self,
        runner: Runner,
        sequences: Callable[[np.ndarray], Sequences],
        count: int,
        head: str | None = None,
    ) -> np.ndarray:
        """The model's outputs [count, ...] for items whose `sequences` go by their numbers."""
        parts = self.stream(runner, sequences, count, head)
        return np.concatenate([outputs for _, outputs in parts])

    def stream(
        self,
        runner: Runner,
        sequences: Callable[[np.ndarray], Sequences],
        count: int,
        head: str | None = None,
        most: int | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `sweep` in order, as the numbers and the outputs of at `most` items at a time."""
        packer = Packer(self.settings.name, {head or self.settings.name: 1.0}, self.sharding)

        def step(which: slice) -> Step:
            numbers = np.arange(which.start, which.stop)
            return packer.load(GlobalBatch.per_example(sequences(numbers).for_scoring(), numbers))

        size = SWEEP_SEQUENCES * self.sharding.ranks // len(sequences(np.arange(1)).lengths)
        for found in runner.stream(step, count, min(size, most or size)):
            if "is_nan" in found and found["is_nan"].any():
                first = sequences(found["example"][found["is_nan"]][:1]).names()[0]["id"]
                raise UniterError(
                    f"The model gives NaN for the example {first!r} of {self.corpus.data}. "
                    "Use the precision fp32, or an earlier checkpoint."
                )
            order = found["example"].argsort()
            yield found["example"][order], found["output"][order]

    @cached_property
    def label_names(self) -> list[str]:
        return self.config.labels
