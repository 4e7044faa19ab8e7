"""Cutting a step into packs for all ranks, choosing how large packs are, and loading them.

A step's `usage` is [examples, columns]: what each example takes of a pack's tokens, text, regions,
sequences and each set of targets. A `limit` is [columns], what one pack holds of each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from uniter.batch import Capacity, PackedBatch, padded, starts_of
from uniter.data.plan import ROUND
from uniter.data.sequences import Sequences, span
from uniter.errors import UniterError

TOKENS, TEXT, REGIONS, SEQUENCES, TARGETS = range(5)  # the first columns of a usage or a limit

# Rows to spare in a pack, in standard deviations of what packs hold. A step that overflows is
# still right, but takes one more pack on each rank.
HEADROOM = 3.0
ALIGNMENT = 16
SAMPLE_STEPS = 32  # from which the size of packs is chosen


class Sharding(NamedTuple):
    """The division of steps over ranks and packs. It never changes what a step computes."""

    rank: int
    ranks: int
    tokens_per_pack: int


@dataclass(frozen=True)
class Targets:
    """The rows of a pack that one head reads, and what it must predict there.

    Attributes:
        rows, labels: [K] and [K, ...].
        real: [K], false for the padding that keeps K fixed.
        shared: what all of the step's targets have in common, by name.
    """

    rows: Tensor
    labels: Tensor
    real: Tensor
    shared: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Pack:
    """One micro-batch, with targets for each loss by name."""

    batch: PackedBatch
    targets: dict[str, Targets]


@dataclass(frozen=True)
class GlobalBatch:
    """A whole step before any feature is read. Each example has as many sequences as the others.

    Attributes:
        rows: [targets], as if the step were one pack.
        labels: [targets, ...], or the name of the store's array that holds the masked regions'.
        counts: [examples], the targets of each.
        is_per_example: whether each example always has one target.
        shared: arrays of fixed shape that every pack gets, as `Targets.shared`.
        others: the batches of losses that have other targets in the same sequences and examples.
    """

    sequences: Sequences
    rows: np.ndarray
    labels: np.ndarray | str
    counts: np.ndarray
    is_per_example: bool = False
    shared: Mapping[str, np.ndarray] = field(default_factory=dict)
    others: Mapping[str, "GlobalBatch"] = field(default_factory=dict)

    @classmethod
    def per_example(cls, sequences: Sequences, labels: np.ndarray) -> Self:
        """Give each example one target, whose row is the example's first CLS."""
        rows = starts_of(sequences.lengths)[:: len(sequences.lengths) // len(labels)]
        return cls(sequences, rows, labels, np.ones(len(labels), np.int64), is_per_example=True)

    @classmethod
    def per_token(cls, sequences: Sequences, rows: np.ndarray, labels: np.ndarray | str) -> Self:
        """Put a target at each of `rows`, which ascend. Each example must be one sequence."""
        counts = np.diff(rows.searchsorted(starts_of(sequences.lengths)), append=len(rows))
        return cls(sequences, rows, labels, counts)

    @property
    def group(self) -> int:
        """Return how many sequences an example has. They stay in one pack."""
        return len(self.sequences.lengths) // len(self.counts)

    @property
    def usage(self) -> np.ndarray:
        sequences = self.sequences
        # A sequence of ready vectors alone has no tokens, but must count for something.
        sizes = [sequences.lengths.clip(min=1), sequences.text_lengths, sequences.region_counts]
        columns = [size.reshape(-1, self.group).sum(1) for size in sizes]
        targets = [batch.counts for batch in (self, *self.others.values())]
        return np.stack([*columns, np.full_like(self.counts, self.group), *targets], axis=1)


@dataclass(frozen=True)
class Step:
    """One rank's part of an optimiser step. Every rank has as many packs as the others.

    Attributes:
        source: the data set that the examples come from.
        weights: the weight of each loss.
        examples, tokens: counted over all ranks, without padding.
        targets: what each loss's sum is divided by: its targets on all ranks.
        names: says what each sequence of the whole step is, for an error message.
        then: if set, there are no packs yet. It takes a `Runner` and makes the real step with the
            model's help, as in mining hard negatives.
    """

    source: str
    packs: list[Pack]
    weights: dict[str, float]
    examples: int = 0
    tokens: int = 0
    targets: dict[str, int] = field(default_factory=dict)
    names: Callable[[], list[dict[str, Any]]] = list
    then: Callable[[Any], "Step"] | None = None


@dataclass
class Packer:
    """Loads one rank's packs of each `GlobalBatch`.

    For training, `fix_shapes` gives all packs one size. Without that it serves for scoring: packs
    are just large enough, and features that are not finite are refused.

    Attributes:
        source, weights: those of its steps.
        longest: the most text tokens, and the most regions, of any sequence.
        worst: the most that one example can use. A step with one past `limit` gets larger packs.
    """

    source: str
    weights: dict[str, float]
    sharding: Sharding
    limit: np.ndarray | None = None
    longest: tuple[int, int] = (0, 0)
    worst: np.ndarray | int = 0
    is_per_example: bool = False

    def fix_shapes(
        self, batch_of_step: Callable[[int], GlobalBatch], longest: tuple[int, int]
    ) -> np.ndarray:
        """Size the packs from a sample of the steps, and return their `limit`."""
        (text, regions), (_, ranks, max_tokens) = longest, self.sharding
        first = batch_of_step(0)
        self.longest, self.is_per_example = longest, first.is_per_example
        per_example = np.array([b.is_per_example for b in (first, *first.others.values())])
        targets = np.where(per_example, 1, text + regions)
        self.worst = worst = first.group * np.r_[max(text + regions, 1), text, regions, 1, targets]
        if first.is_per_example:
            worst[TARGETS] = 1
        if worst[TOKENS] > max_tokens:
            raise UniterError(
                f"One example of {self.source} can have {worst[TOKENS]} tokens. "
                f"Raise tokens_per_pack from {max_tokens} to at least that."
            )
        # One step from each of the first rounds: steps of one round are too much alike.
        steps = [batch_of_step(number * ROUND).usage for number in range(SAMPLE_STEPS)]
        self.limit = limit = fit_limit(steps, ranks, max_tokens)
        if first.is_per_example:
            limit[TARGETS] = min(limit[TARGETS], limit[SEQUENCES] // first.group)
            limit[SEQUENCES] = limit[TARGETS] * first.group
        # Another loss with a target at each CLS may predict for all of a pack's sequence slots.
        limit[TARGETS + 1 :][per_example[1:]] = limit[SEQUENCES]
        return limit

    def load(self, batch: GlobalBatch) -> Step:
        """Read this rank's part of the step."""
        (rank, ranks, max_tokens), usage, limit = self.sharding, batch.usage, self.limit
        if limit is None:
            # Scoring keeps no activations, so one example may be larger than a training pack.
            tokens = max(max_tokens, usage[:, TOKENS].max())
            bounds = cut(usage, ranks, token_limit(tokens, usage.shape[1]))
        else:
            limit = np.maximum(limit, self.worst) if (usage > limit).any() else limit
            bounds = cut(usage, ranks, limit)
        packs = len(bounds) // ranks
        rank_bounds = bounds[rank * packs : (rank + 1) * packs + 1]
        return Step(
            self.source,
            [self._pack(batch, slice(*pair), limit) for pair in pairwise(rank_bounds)],
            self.weights,
            examples=len(batch.counts),
            tokens=int(usage[:, TOKENS].sum()),
            targets={
                name: max(len(batch.others.get(name, batch).rows), 1) for name in self.weights
            },
            names=batch.sequences.names,
        )

    def _pack(self, batch: GlobalBatch, examples: slice, limit: np.ndarray | None) -> Pack:
        which = slice(examples.start * batch.group, examples.stop * batch.group)
        sequences = batch.sequences.part(which)
        first_row = span(batch.sequences.lengths, which).start
        sources = [batch, *batch.others.values()]
        spans = [span(source.counts, examples) for source in sources]
        if limit is None:
            sequences, sizes = sequences.for_scoring(), [max(s.stop - s.start, 1) for s in spans]
            capacity = Capacity.holding(sequences.text_lengths, sequences.region_counts)
            capacity = capacity._replace(sequences=max(capacity.sequences, batch.group))
        else:
            sizes = limit[TARGETS:].tolist()
            capacity = Capacity(*(max(n, 1) for n in (*limit[:TARGETS].tolist(), *self.longest)))

        def load_targets(source: GlobalBatch, part: slice, size: int) -> Targets:
            rows = source.rows[part] - first_row
            if isinstance(source.labels, str):
                labels = sequences.read_masked(source.labels, size)
            else:
                labels = padded(source.labels[part], size)
            real = padded(np.ones(len(rows), bool), size)
            shared = {name: torch.from_numpy(array) for name, array in source.shared.items()}
            return Targets(padded(rows, size), labels, real, shared)

        targets, *others = map(load_targets, sources, spans, sizes)
        by_loss = dict.fromkeys(self.weights, targets)
        by_loss |= zip(batch.others, others, strict=True)
        return Pack(sequences.read(capacity), by_loss)


def cut(usage: np.ndarray, ranks: int, limit: np.ndarray, min_packs: int = 1) -> np.ndarray:
    """Return the bounds [ranks * packs + 1] of the fewest packs per rank that fit `limit`.

    Examples keep their order, and packs get near-equal numbers of tokens. Some may be empty.
    """
    if (usage > limit).any():
        raise ValueError(f"One example takes {usage.max(0)}, more than a whole pack: {limit}")
    middles = np.cumsum(usage[:, TOKENS]) - usage[:, TOKENS] / 2
    total = usage.sum(0)
    for packs in count(max(min_packs, int(np.ceil((total / limit.clip(min=1) / ranks).max())))):
        bounds = np.searchsorted(middles, np.linspace(0, total[TOKENS], ranks * packs + 1))
        if (_held(usage, bounds) <= limit).all():
            break
    return bounds


def token_limit(tokens: int, columns: int) -> np.ndarray:
    """Return a limit on the tokens alone."""
    return np.array([tokens, *[np.inf] * (columns - 1)])


def fit_limit(
    steps: list[np.ndarray], ranks: int, max_tokens: int, headroom: float = HEADROOM
) -> np.ndarray:
    """Return the smallest limit under which nearly all steps take the same number of packs.

    `steps` holds the usage of each step of a sample.
    """
    loose = token_limit(max_tokens, steps[0].shape[1])
    packs = max((len(cut(usage, ranks, loose)) - 1) // ranks for usage in steps)
    fullest = np.array([_held(usage, cut(usage, ranks, loose, packs)).max(0) for usage in steps])
    needed = np.maximum(fullest.max(0), fullest.mean(0) + headroom * fullest.std(0))
    return np.minimum(np.ceil(needed / ALIGNMENT) * ALIGNMENT, loose).astype(np.int64)


def _held(usage: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return [packs, columns], what the packs between these bounds hold."""
    return np.diff(np.pad(usage.cumsum(0), [(1, 0), (0, 0)])[bounds], axis=0)
