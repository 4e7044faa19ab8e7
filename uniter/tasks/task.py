"""What the training loop needs from a task."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from uniter.batch import PackedBatch
from uniter.data.prefetch import prefetch

SWEEP_SEQUENCES = 1024  # loaded at a time, when scoring

Outputs = dict[str, np.ndarray]


class Sharding(NamedTuple):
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
        names: says what each sequence of the whole step is, for an error message.
        then: if given, there are no packs yet, and this makes the real step with the model's help,
            as in mining hard negatives.
    """

    source: str
    packs: list[Pack]
    weights: dict[str, float]
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    names: Callable[[], list[dict[str, Any]]] = list
    then: Callable[["Runner"], "Step"] | None = None


@dataclass(frozen=True)
class Runner:
    """A model in evaluation mode. All ranks must make the same calls, as ZeRO-3 requires.

    Attributes:
        call: runs the model's method of this name, without gradients.
        gather: every rank's value, on every rank.
    """

    call: Callable[..., Any]
    gather: Callable[[Any], list[Any]]
    device: torch.device
    rank: int

    def sweep(self, step: Callable[[slice], Step], examples: int, size: int) -> Outputs:
        """Return all of `stream` at once."""
        return _joined(self.stream(step, examples, size))

    def stream(self, step: Callable[[slice], Step], examples: int, size: int) -> Iterator[Outputs]:
        """Yield the model's `pack_outputs` from all ranks, for `size` examples at a time."""
        starts = range(0, examples, size)
        slices = [slice(start, min(start + size, examples)) for start in starts]
        steps = prefetch(step, slices, self.device)
        shown = tqdm(steps, "Scoring", len(slices), leave=False, delay=2, disable=self.rank > 0)
        for loaded in shown:
            packs = (self.call("pack_outputs", pack) for pack in loaded.packs)
            arrays = [{name: values.cpu().numpy() for name, values in p.items()} for p in packs]
            yield _joined(pack for rank in self.gather(arrays) for pack in rank)


def _joined(parts: Iterable[Outputs]) -> Outputs:
    columns = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            columns[name].append(values)
    return {name: np.concatenate(values) for name, values in columns.items()}


class Task(Protocol):
    """Goes with a model that has two methods of a `Pack`.

    `pack_losses` gives each loss summed over the pack's real targets. `pack_outputs` gives named
    tensors with one row for each real target.
    """

    def step(self, number: int) -> Step:
        """A pure function of the seed and of `number`, which counts from 0."""

    def validate(self, runner: Runner) -> dict[str, float]:
        """Scores on held-out examples, each counted once on any number of ranks."""

    def merit(self, scores: dict[str, float]) -> float | None:
        """A run ends with the weights of highest merit; with None, the last ones."""
