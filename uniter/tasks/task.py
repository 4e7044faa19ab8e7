"""The base of every task, pretraining included: what it reads, and what it can do."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from uniter.batch import PackedBatch, to_device
from uniter.config import Section
from uniter.data.corpus import Corpus
from uniter.data.dataset import Dataset, RequiredColumns
from uniter.data.packing import GlobalBatch, Sharding
from uniter.data.sequences import Sequences
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel
from uniter.tasks.finetuning.predictions import Prediction
from uniter.tasks.steps import Packer, Runner

EXAMPLES_PER_PASS = 256


class TaskSettings(Section):
    """The keys under `task`. `metric` picks the best checkpoint, in place of the task's default."""

    name: str
    metric: str | None = None


class Result(NamedTuple):
    """The result of an evaluation.

    Attributes:
        scores: empty for a split without labels.
        write: given a folder, writes the predictions there and returns the file.
    """

    scores: dict[str, float]
    write: Callable[[Path], Path] | None = None


class Task:
    """A task on one corpus. Other code asks these attributes and methods, never a task's name.

    Attributes:
        title, example_call, pipeline_tag: for the model's card.
        required: what it reads of an example.
        optional_texts: the texts of `required` that `predict` can do without.
        label_column: null where an example has no label. None if examples need none.
        keeps_masks: whether "[MASK]" in a text given to `predict` is the mask token.
        has_fixed_outputs: whether a logit means the same for every image.
        ranks_pairs: whether the model scores how well a text fits an image, and so can search.
        pretrained_heads: those with which a pretrained model can do the task without finetuning.
    """

    Settings: ClassVar[type[TaskSettings]] = TaskSettings
    model_class: ClassVar[type[UniterPreTrainedModel]]
    title: ClassVar[str] = "a task of its own"
    example_call: ClassVar[str] = '"photo.jpg", "A dog runs on the grass."'
    pipeline_tag: ClassVar[str | None] = None
    required: ClassVar[RequiredColumns] = RequiredColumns()
    optional_texts: ClassVar[tuple[str, ...]] = ()
    label_column: ClassVar[str | None] = None
    keeps_masks: ClassVar[bool] = False
    has_fixed_outputs: ClassVar[bool] = True
    ranks_pairs: ClassVar[bool] = False
    pretrained_heads: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, settings: Any, config: UniterConfig, corpus: Corpus, sharding: Sharding
    ) -> None:
        self.settings, self.config, self.corpus, self.sharding = settings, config, corpus, sharding

    @classmethod
    def from_config(
        cls, config: UniterConfig, corpus: Corpus, sharding: Sharding, **overrides: Any
    ) -> Self:
        """Open the task with a saved model's settings. Keys that are not settings are ignored."""
        stored = {"name": ""} | (config.task or {}) | overrides
        known = {key: stored[key] for key in stored.keys() & cls.Settings.model_fields}
        return cls(cls.Settings(**known), config, corpus, sharding)

    @classmethod
    def extend_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> None:
        """Add the task's own tokens, if it has any."""

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint as `model_class` must have it for this task."""
        raise NotImplementedError

    @classmethod
    def max_wordpieces(cls, config: UniterConfig) -> int:
        """Return the longest text for which the model has positions, beside CLS and SEP."""
        return (config.max_position_embeddings - 1) // cls.required.texts_per_sequence - 1

    @classmethod
    def labelled(cls, data: Dataset, rows: np.ndarray) -> np.ndarray:
        """Return [rows], true where there is a label."""
        if cls.label_column is None:
            return np.ones(len(rows), bool)
        return np.asarray(data.column(cls.label_column, rows).is_valid())

    def sequences(self, examples: np.ndarray) -> Sequences:
        """Return the encoder's sequences: as many for each example as for the others."""
        corpus = self.corpus
        return Sequences.of(corpus, corpus.text(examples), corpus.images[examples])

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        """Score the corpus. `scratch` is a folder where a long evaluation may keep its progress."""
        raise NotImplementedError

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        """Give at most `top` answers for each example. `inputs` are their `sequences`, padded."""
        raise NotImplementedError

    def explained_sequences(self, sequences: Sequences, prediction: Prediction) -> list[int]:
        """Return which of one example's sequences an explanation shows. They have one text."""
        ids = np.split(sequences.input_ids, sequences.text_lengths.cumsum()[:-1])
        return [number for number, text in enumerate(ids) if np.array_equal(text, ids[0])]

    def beyond_the_head(self) -> np.ndarray:
        """Return [examples], true where the model has no output for what an example's label is."""
        return np.zeros(len(self.corpus), bool)

    def values(self, column: str, examples: np.ndarray) -> list[Any]:
        return self.corpus.data.column(column, self.corpus.rows[examples]).to_pylist()


def example_batches(
    task: Task, examples: np.ndarray, device: torch.device
) -> Iterator[PackedBatch]:
    for chunk in np.array_split(examples, -(-len(examples) // EXAMPLES_PER_PASS)):
        yield from packed_batches(task, task.sequences(chunk), len(chunk), device)


def packed_batches(
    task: Task, sequences: Sequences, examples: int, device: torch.device
) -> Iterator[PackedBatch]:
    draft = GlobalBatch.per_example(sequences.for_scoring(), np.arange(examples))
    step = Packer("", {"": 1}, task.sharding).load(draft)
    return (to_device(pack.batch, device) for pack in step.packs)
