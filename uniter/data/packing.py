"""Cutting a step into packs for all ranks, and choosing how large packs are.

A step's `usage` is [examples, 5]: what each example takes of a pack's tokens, text, regions,
sequences and targets. A `limit` is [5], what one pack holds of each.
"""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from uniter.batch import PackedBatch, starts_of
from uniter.data.sequences import Sequences

# Rows to spare in a pack, in standard deviations of what packs hold. A step that overflows is
# still right, but takes one more pack on each rank.
HEADROOM = 3.0
ALIGNMENT = 16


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
class GlobalBatch:
    """A whole step before any feature is read. Each example has as many sequences as the others.

    Attributes:
        rows: [targets], as if the step were one pack.
        labels: [targets, ...], or the name of the store's array that holds the masked regions'.
        counts: [examples], the targets of each.
        is_per_example: whether each example always has one target.
    """

    sequences: Sequences
    rows: np.ndarray
    labels: np.ndarray | str
    counts: np.ndarray
    is_per_example: bool = False

    @classmethod
    def per_example(cls, sequences: Sequences, labels: np.ndarray) -> Self:
        """One target for each example, whose row is the example's first CLS."""
        rows = starts_of(sequences.lengths)[:: len(sequences.lengths) // len(labels)]
        return cls(sequences, rows, labels, np.ones(len(labels), np.int64), is_per_example=True)

    @classmethod
    def per_token(cls, sequences: Sequences, rows: np.ndarray, labels: np.ndarray | str) -> Self:
        """One target for each of `rows`, which ascend. Each example is one sequence."""
        counts = np.diff(rows.searchsorted(starts_of(sequences.lengths)), append=len(rows))
        return cls(sequences, rows, labels, counts)

    @property
    def group(self) -> int:
        """The sequences of one example, which stay in one pack."""
        return len(self.sequences.lengths) // len(self.counts)

    @property
    def usage(self) -> np.ndarray:
        sequences = self.sequences
        # A sequence of ready vectors alone has no tokens, but must count for something.
        sizes = [sequences.lengths.clip(min=1), sequences.text_lengths, sequences.region_counts]
        columns = [size.reshape(-1, self.group).sum(1) for size in sizes]
        return np.stack([*columns, np.full_like(self.counts, self.group), self.counts], axis=1)


def cut(usage: np.ndarray, ranks: int, limit: np.ndarray, at_least: int = 1) -> np.ndarray:
    """Bounds [ranks * packs + 1] of the fewest packs per rank that stay within `limit`.

    Examples keep their order, and packs get near-equal numbers of tokens. Some may be empty.
    """
    if (usage > limit).any():
        raise ValueError(f"One example takes {usage.max(0)}, more than a whole pack: {limit}")
    middles = np.cumsum(usage[:, 0]) - usage[:, 0] / 2
    total = usage.sum(0)
    for packs in count(max(at_least, int(np.ceil((total / limit.clip(min=1) / ranks).max())))):
        bounds = np.searchsorted(middles, np.linspace(0, total[0], ranks * packs + 1))
        if (_held(usage, bounds) <= limit).all():
            break
    return bounds


def token_limit(tokens: int) -> np.ndarray:
    return np.array([tokens, *[np.inf] * 4])


def fit_limit(
    steps: list[np.ndarray], ranks: int, max_tokens: int, headroom: float = HEADROOM
) -> np.ndarray:
    """The least limit under which nearly every step like these takes the same number of packs.

    `steps` holds the usage of each sample step.
    """
    loose = token_limit(max_tokens)
    packs = max((len(cut(usage, ranks, loose)) - 1) // ranks for usage in steps)
    fullest = np.array([_held(usage, cut(usage, ranks, loose, packs)).max(0) for usage in steps])
    needed = np.maximum(fullest.max(0), fullest.mean(0) + headroom * fullest.std(0))
    return np.minimum(np.ceil(needed / ALIGNMENT) * ALIGNMENT, loose).astype(np.int64)


def _held(usage: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """[packs, 5]"""
    return np.diff(np.pad(usage.cumsum(0), [(1, 0), (0, 0)])[bounds], axis=0)
