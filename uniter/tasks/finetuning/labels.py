"""Label names: finding them in a table, comparing their spellings, and adding them to a head."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import torch

from uniter.batch import ranges, starts_of
from uniter.data.dataset import Dataset
from uniter.data.example_data import ExampleData
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.metrics.answers import label_key
from uniter.model.checkpoint import Checkpoint
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.task import TaskSettings

logger = logging.getLogger(__name__)

MAX_LABELS = 100_000
SHOWN = 5

# Gives the spellings of one label the same text.
Key = Callable[[str], str]


class LabelSettings(TaskSettings):
    """The keys of a task with labels. `spelling` is None in a model that does not record it."""

    spelling: Literal["careful", "exact"] | None = None


class NamedLabels(DownstreamTask):
    """A task whose outputs are the labels found in its training rows.

    Training, scoring and analyses all compare labels by the one function that `key_for` gives.
    """

    Settings: ClassVar[type[TaskSettings]] = LabelSettings

    @classmethod
    def find_labels(cls, settings: Any, data: Dataset, rows: np.ndarray) -> list[str]:
        """Return the labels that a new head would get for these rows."""
        raise NotImplementedError

    @classmethod
    def key_for(cls, settings: Any, data: Dataset, rows: np.ndarray) -> Key:
        """Return the function that maps all spellings of one label to the same text."""
        return label_key if getattr(settings, "spelling", None) == "careful" else str

    @classmethod
    def with_defaults(
        cls, settings: Any, data: ExampleData, rows: np.ndarray, stored: dict[str, Any]
    ) -> Any:
        if not hasattr(settings, "spelling"):
            return settings
        spelling = settings.spelling or stored.get("spelling") or "careful"
        return settings.model_copy(update={"spelling": spelling})

    @classmethod
    def new_labels(
        cls, settings: Any, data: ExampleData, rows: np.ndarray, known: list[str]
    ) -> list[str]:
        key = cls.key_for(settings, data, rows)
        keys = set(map(key, known))
        return [name for name in cls.find_labels(settings, data, rows) if key(name) not in keys]

    @cached_property
    def key(self) -> Key:
        return self.key_for(self.settings, self.corpus.data, self.corpus.rows)

    @cached_property
    def names_by_key(self) -> dict[str, str]:
        """Return the model's name for each key. Of two that share one, it is the first."""
        return {self.key(name): name for name in reversed(self.label_names)}


def commonest_spellings(labels: Iterable[Counter[str]]) -> list[str]:
    """Name each label by its commonest spelling, and log those that have several."""
    ranked = [[spelling for spelling, _ in counts.most_common()] for counts in labels]
    if merged := [" = ".join(map(repr, names[:SHOWN])) for names in ranked if len(names) > 1]:
        message = "%d labels have several spellings, which are read as one: %s"
        logger.info(message, len(merged), "; ".join(merged[:SHOWN]))
    return [names[0] for names in ranked]


def label_fields(names: Sequence[str]) -> dict[str, Any]:
    """Return the config fields that give a head these labels."""
    if len(names) > MAX_LABELS:
        raise UniterError(
            f"There are {len(names):,} different labels, and the limit is {MAX_LABELS:,}. "
            "Check that the right column was imported as the label. For VQA, you can also raise "
            "task.min_answer_count."
        )
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def read_label_names(path: Path) -> list[str]:
    """Read a JSON list of names, or a map from name to index like the original's ans2label."""
    names = read_json(path)
    if isinstance(names, dict):
        by_index = {str(index): name for name, index in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not is_list or not names or len(set(names)) != len(names):
        raise UniterError(f"{path} must list each label once, or map each to its index from 0.")
    return names


def with_more_labels(
    checkpoint: Checkpoint, model_class: type[UniterForTask], labels: list[str]
) -> Checkpoint:
    """Add an output to the head for each of `labels`. The others keep their numbers and weights."""
    config, shown = checkpoint.config, ", ".join(map(repr, labels[:SHOWN]))
    wider = checkpoint.with_fields(**label_fields([*config.labels, *labels]))
    with torch.device("meta"):
        wanted = model_class(wider.config).state_dict()
    grown = {}
    for name, old in checkpoint.tensors.items():
        if name not in wanted or wanted[name].shape == old.shape:
            continue
        new = config.initializer_range * torch.randn(len(labels), *old.shape[1:])
        # Around the mean of the others, a new label starts out no likelier than they are.
        grown[name] = torch.cat([old.float(), old.float().mean(0) + new])
        if grown[name].shape != wanted[name].shape:
            raise UniterError(
                f"The head in {checkpoint.source} cannot take new labels, such as {shown}. "
                "Set model.new_head=true."
            )
    logger.info("Adding %d labels to the head of %s: %s", len(labels), checkpoint.source, shown)
    return replace(wider, tensors=wider.tensors | grown)


class TrueLabels:
    """Each example's labels, once each however they are spelled, laid end to end.

    Attributes:
        names: the model's labels, then those that only the table has.
        numbers: places in `names`.
        starts, counts: [examples], of each one's numbers.
        duplicates: pairs of the model's labels that are spellings of one, the later one first.
    """

    def __init__(self, column: pa.Array, model_labels: list[str], key: Key) -> None:
        labels, owners = flatten(column)
        encoded = labels.dictionary_encode()
        numbers: dict[str, int] = {}
        firsts = [numbers.setdefault(key(name), n) for n, name in enumerate(model_labels)]
        self.duplicates = [
            (number, first) for number, first in enumerate(firsts) if number != first
        ]
        self.names, by_spelling = list(model_labels), []
        for spelling in encoded.dictionary.to_pylist():
            by_spelling.append(numbers.setdefault(key(spelling), len(self.names)))
            if by_spelling[-1] == len(self.names):
                self.names.append(spelling)
        places = np.array(by_spelling, np.int64)[encoded.indices.to_numpy()]
        owners, self.numbers = np.divmod(
            np.unique(owners * len(self.names) + places), len(self.names)
        )
        self.counts = np.bincount(owners, minlength=len(column))
        self.starts = starts_of(self.counts)

    def of(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each label's place in `examples`, and its number."""
        counts = self.counts[examples]
        owners = np.arange(len(examples)).repeat(counts)
        return owners, self.numbers[ranges(self.starts[examples], counts)]


def flatten(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the labels in a column of single ones or of lists, and the row of each."""
    if pa.types.is_list(column.type):
        counts = np.asarray(column.value_lengths().fill_null(0))
        return column.flatten(), np.arange(len(column)).repeat(counts)
    return column.drop_null().cast(pa.string()), np.flatnonzero(np.asarray(column.is_valid()))
