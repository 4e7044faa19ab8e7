"""From a whole step's sequences and targets to this rank's packs."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from uniter.batch import Capacity, padded, starts_of
from uniter.data.packing import cut, fit_limit, token_limit
from uniter.data.plan import ROUND
from uniter.data.sequences import Sequences, span
from uniter.errors import UniterError
from uniter.tasks.task import Pack, Sharding, Step, Targets

SAMPLE_STEPS = 32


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


@dataclass
class Packer:
    """Packs are just large enough, until `fix_shapes` gives them one size.

    Attributes:
        weights: of the losses that its steps compute.
        limit: what each pack holds: see `uniter.data.packing`.
        longest: the most text tokens, and the most regions, of any sequence.
        worst: the most that one example can use. A step with one past `limit` gets larger packs.
    """

    source: str
    weights: dict[str, float]
    sharding: Sharding
    limit: np.ndarray | None = None
    longest: tuple[int, int] = (0, 0)
    worst: np.ndarray | int = 0

    def fix_shapes(
        self, draft: Callable[[int], GlobalBatch], longest: tuple[int, int]
    ) -> np.ndarray:
        """Size the packs from a sample of the steps that `draft` gives. Returns their `limit`."""
        text, regions = self.longest = longest
        first = draft(0)
        self.worst = worst = first.group * np.array([max(text + regions, 1), text, regions, 1, 0])
        worst[4] = 1 if first.is_per_example else max(longest)
        self._check_fits(int(worst[0]))
        # One step from each of the first rounds: steps of one round are too much alike.
        steps = [draft(number * ROUND).usage for number in range(SAMPLE_STEPS)]
        self.limit = fit_limit(steps, self.sharding.ranks, self.sharding.tokens_per_pack)
        if first.is_per_example:
            self.limit[4] = min(self.limit[4], self.limit[3] // first.group)
            self.limit[3] = self.limit[4] * first.group
        return self.limit

    def load(self, draft: GlobalBatch) -> Step:
        """Read this rank's share of the step."""
        (rank, ranks, max_tokens), usage = self.sharding, draft.usage
        limit = self.limit
        if limit is None:
            # Scoring keeps no activations, so one example may be larger than a training pack.
            bounds = cut(usage, ranks, token_limit(max(max_tokens, usage[:, 0].max())))
        else:
            limit = np.maximum(limit, self.worst) if (usage > limit).any() else limit
            bounds = cut(usage, ranks, limit)
        packs = len(bounds) // ranks
        own = pairwise(bounds[rank * packs : (rank + 1) * packs + 1])
        return Step(
            self.source,
            [self._pack(draft, slice(*pair), limit) for pair in own],
            self.weights,
            examples=len(draft.counts),
            tokens=int(usage[:, 0].sum()),
            targets=len(draft.rows),
            names=draft.sequences.names,
        )

    def _pack(self, draft: GlobalBatch, examples: slice, limit: np.ndarray | None) -> Pack:
        which = slice(examples.start * draft.group, examples.stop * draft.group)
        sequences, own = draft.sequences.part(which), span(draft.counts, examples)
        rows = draft.rows[own] - span(draft.sequences.lengths, which).start
        if limit is None:
            capacity = Capacity.holding(sequences.text_lengths, sequences.region_counts)
            capacity = capacity._replace(sequences=max(capacity.sequences, draft.group))
            size = max(len(rows), 1)
        else:
            tokens, text, regions, slots, size = limit.tolist()
            sizes = (tokens, text, regions, slots, *self.longest)
            capacity = Capacity(*(max(each, 1) for each in sizes))
        if isinstance(draft.labels, str):
            labels = sequences.read_masked(draft.labels, size)
        else:
            labels = padded(draft.labels[own], size)
        targets = Targets(padded(rows, size), labels, padded(np.ones(len(rows), bool), size))
        return Pack(sequences.read(capacity), dict.fromkeys(self.weights, targets))

    def _check_fits(self, tokens: int) -> None:
        if tokens > self.sharding.tokens_per_pack:
            raise UniterError(
                f"One example of {self.source} can have {tokens} tokens. "
                f"Raise tokens_per_pack from {self.sharding.tokens_per_pack} to at least that."
            )
