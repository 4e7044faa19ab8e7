"""The base of every task, pretraining included, and how the loop and the model meet it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from uniter.batch import PackedBatch, to_device
from uniter.config import Section
from uniter.data.corpus import Corpus
from uniter.data.dataset import Dataset, RequiredColumns
from uniter.data.packing import GlobalBatch, Packer, Sharding, Step
from uniter.data.prefetch import prefetch
from uniter.data.sequences import Sequences
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel

CPU_TOKENS_PER_PACK = 4096  # in scoring: a pack's activations then stay in the cache
SWEEP_SEQUENCES = 1024  # loaded at a time, when scoring
EXAMPLES_PER_PASS = 256

# What a model says about one example: its best answers, the best first.
Prediction = list[dict[str, Any]]
Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Runner:
    """A model in evaluation mode. All ranks must make the same calls, as ZeRO-3 requires.

    Attributes:
        call: runs the model's method of this name, without gradients.
        gather: returns every rank's value, on every rank.
    """

    call: Callable[..., Any]
    gather: Callable[[Any], list[Any]]
    device: torch.device
    rank: int

    def stream(
        self, packer: Packer, batch_of: Callable[[np.ndarray], GlobalBatch], count: int, size: int
    ) -> Iterator[Outputs]:
        """Yield the `pack_outputs` of all ranks for items 0 to `count`, `size` items at a time."""

        def load(start: int) -> Step:
            return packer.load(batch_of(np.arange(start, min(start + size, count))))

        starts = range(0, count, size)
        steps = prefetch(load, starts, self.device)
        quiet = self.rank > 0
        for step in tqdm(steps, "Scoring", len(starts), leave=False, delay=2, disable=quiet):
            packs = (self.call("pack_outputs", pack) for pack in step.packs)
            arrays = [{name: values.cpu().numpy() for name, values in p.items()} for p in packs]
            yield concatenate([pack for rank in self.gather(arrays) for pack in rank])


def concatenate(parts: list[Outputs]) -> Outputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class TrainingPlan(Protocol):
    """The steps and the validation of a run, which is all that the training loop needs of a task.

    Its model has two methods that take a `Pack`. `pack_losses` gives each loss, summed over the
    real targets. `pack_outputs` gives named tensors with one row for each real target.
    """

    def step(self, number: int) -> Step:
        """Return a step as a pure function of the seed and of `number`, which counts from 0."""

    def validate(self, runner: Runner) -> dict[str, float]:
        """Return scores on held-out examples, each counted once on any number of ranks."""

    def validation_score(self, scores: dict[str, float]) -> float | None:
        """Return the number whose highest value picks the final weights, or None for the last."""


class TaskSettings(Section):
    """The keys under `task`.

    Attributes:
        metric: picks the best checkpoint, in place of the task's default.
        default_text: what a prediction takes where it is given no text.
    """

    name: str
    metric: str | None = None
    default_text: str | None = None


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

    In every method, `examples` are numbers in `self.corpus`, and `rows` are rows of a table.

    Attributes:
        Settings: the keys under `task` in a config. `self.settings` holds their values.
        model_class: the encoder with this task's head.
        title, example_call, pipeline_tag: what the model's card shows.
        required: the texts and images that it reads of an example.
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
        """Add the task's extra tokens, if any. `adapt` must give the model embeddings for them."""

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint as this task needs it, such as with more token types."""
        return checkpoint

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
        """Return the encoder's sequences, the same number for each example.

        The default is one, of the example's text and images. Build others with `Sequences.of`.
        """
        corpus = self.corpus
        return Sequences.of(corpus, corpus.text(examples), corpus.images[examples])

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        """Score the corpus. `scratch` is a folder where a long evaluation may keep its progress."""
        raise NotImplementedError

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        """Return at most `top` answers for each example, as dicts, the best first.

        `inputs` are the examples' `sequences` as padded tensors, ready for `model(**inputs)`.
        """
        raise NotImplementedError

    def explained_sequences(self, sequences: Sequences, prediction: Prediction) -> list[int]:
        """Return which of one example's sequences an explanation shows. They have one text."""
        ids = np.split(sequences.input_ids, sequences.text_lengths.cumsum()[:-1])
        return [number for number, text in enumerate(ids) if np.array_equal(text, ids[0])]

    def beyond_the_head(self) -> np.ndarray:
        """Return [examples], true where the model has no output for what an example's label is."""
        return np.zeros(len(self.corpus), bool)

    def values(self, column: str, examples: np.ndarray) -> list[Any]:
        """Return these examples' cells in a column of the table."""
        return self.corpus.data.column(column, self.corpus.rows[examples]).to_pylist()


def example_batches(
    task: Task, examples: np.ndarray, device: torch.device
) -> Iterator[PackedBatch]:
    """Yield the task's sequences for these examples in packs, on the device."""
    for chunk in np.array_split(examples, -(-len(examples) // EXAMPLES_PER_PASS)):
        yield from packed_batches(task, task.sequences(chunk), len(chunk), device)


def packed_batches(
    task: Task, sequences: Sequences, examples: int, device: torch.device
) -> Iterator[PackedBatch]:
    """Yield the sequences of that many examples in packs on the device, all on this rank."""
    batch = GlobalBatch.per_example(sequences, np.arange(examples))
    packs = Packer("", {}, task.sharding._replace(rank=0, ranks=1)).load(batch).packs
    return (to_device(pack.batch, device) for pack in packs)
