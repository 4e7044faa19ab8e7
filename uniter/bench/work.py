"""One set of examples, as the baseline's length buckets and as our evenly filled steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from uniter.batch import to_device
from uniter.data.packing import GlobalBatch, Sharding, fit_limit
from uniter.data.plan import Pairs, PairStream, deal
from uniter.tasks.steps import Packer, Runner, Step

BUCKET = 8192  # examples that the baseline sorts by length at a time, as the original does


class Kind(NamedTuple):
    """One kind of step, and how many of them a pass has."""

    stream: PairStream
    global_batch: Callable[[Pairs], GlobalBatch]
    packer: Packer
    steps: int


class Work(NamedTuple):
    """One step."""

    kind: Kind
    pairs: Pairs

    def load(self) -> Step:
        return self.kind.packer.load(self.kind.global_batch(self.pairs))

    def ready(self, device: torch.device) -> Step:
        """As one batch of just the right size, already on the device."""
        unbounded = replace(self.kind.packer, limit=None, sharding=Sharding(0, 1, 2**31))
        return to_device(unbounded.load(self.kind.global_batch(self.pairs)), device)

    @property
    def lengths(self) -> np.ndarray:
        return self.pairs.lengths(self.kind.stream.corpus)


@dataclass
class Repeated:
    """A task for the training loop that goes round these steps, reading them anew each time."""

    work: list[Work]

    def step(self, number: int) -> Step:
        return self.work[number % len(self.work)].load()

    def validate(self, runner: Runner) -> dict[str, float]:
        return {}

    def validation_score(self, scores: dict[str, float]) -> None:
        return None


def same_examples(kinds: list[Kind], size: int) -> tuple[list[Work], list[Work]]:
    """The baseline's batches are from across a sorted bucket, and so as full as in a long run."""
    bucketed: list[Work] = []
    dealt: list[Work] = []
    for kind in kinds:
        batches = max(BUCKET // size, kind.steps)
        pool = Work(kind, kind.stream.take(0, batches * size))
        by_length = pool.lengths.argsort().reshape(batches, size)
        chosen = by_length[((np.arange(kind.steps) + 0.5) * batches / kind.steps).astype(int)]
        bucketed += [Work(kind, pool.pairs.take(batch)) for batch in chosen]
        same = Work(kind, pool.pairs.take(chosen.ravel()))
        hands = deal(same.lengths, kind.steps, np.random.default_rng(0))
        dealt += [Work(kind, same.pairs.take(hand)) for hand in hands]
    _fit_packs(kinds, dealt)
    return bucketed, dealt


def _fit_packs(kinds: list[Kind], work: list[Work]) -> None:
    """A run sizes its packs from a sample of its own steps, and these are not from its stream."""
    limits = []
    for kind in kinds:
        usages = [kind.global_batch(pairs).usage for own, pairs in work if own is kind]
        needed = fit_limit(usages, 1, kind.packer.sharding.tokens_per_pack, headroom=0)
        assert kind.packer.limit is not None
        limits.append(kind.packer.limit)
        limits[-1][:3] = np.maximum(limits[-1], needed)[:3]
    for limit in limits:
        limit[0] = max(each[0] for each in limits)
