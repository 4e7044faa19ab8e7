"""What the training loop needs from a task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from uniter.batch import PackedBatch


class Share(NamedTuple):
    """How steps are divided. It never changes what a step computes."""

    rank: int
    ranks: int
    tokens_per_pack: int


@dataclass(frozen=True)
class Targets:
    """What one head must predict in a pack.

    Attributes:
        rows: [K], the rows of the pack that the head reads.
        labels: [K, ...].
        real: [K], false for the padding that keeps K fixed.
    """

    rows: Tensor
    labels: Tensor
    real: Tensor


@dataclass(frozen=True)
class Pack:
    """One micro-batch, with targets for each loss by name."""

    batch: PackedBatch
    targets: dict[str, Targets]


@dataclass(frozen=True)
class Step:
    """One rank's share of an optimiser step. Every rank has as many packs as the others.

    Attributes:
        source: the data set that the examples come from.
        weights: of each loss.
        examples, tokens, targets: counted over all ranks, without padding.
    """

    source: str
    packs: list[Pack]
    weights: dict[str, float]
    examples: int
    tokens: int
    targets: int


@dataclass(frozen=True)
class Evaluation:
    """One pass over held-out examples.

    Attributes:
        step: this rank's share of each of the `steps` batches, by number.
        metrics: from the outputs of the model's `pack_outputs`, joined over all packs and ranks.
    """

    steps: int
    step: Callable[[int], Step]
    metrics: Callable[[dict[str, np.ndarray]], dict[str, float]]


class Task(Protocol):
    """Goes with a model that has two methods of a `Pack`.

    `pack_losses` gives each loss summed over the pack's real targets. `pack_outputs` gives named
    tensors with one row for each real target.
    """

    def step(self, number: int) -> Step:
        """A pure function of the seed and of `number`, which counts from 0."""

    def evaluations(self) -> list[Evaluation]: ...
