"""Optimiser steps and scoring passes: loading a rank's packs, and running a model over them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from tqdm import tqdm

from uniter.batch import Capacity, padded
from uniter.data.packing import GlobalBatch, Pack, Sharding, Targets, cut, fit_limit, token_limit
from uniter.data.plan import ROUND
from uniter.data.prefetch import prefetch
from uniter.data.sequences import span
from uniter.errors import UniterError

CPU_TOKENS_PER_PACK = 4096  # in scoring: a pack's activations then stay in the cache
SWEEP_SEQUENCES = 1024  # loaded at a time, when scoring

Outputs = dict[str, np.ndarray]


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


class TrainingPlan(Protocol):
    """What the training loop needs. It goes with a model that has two methods of a `Pack`.

    `pack_losses` gives each loss summed over the pack's real targets. `pack_outputs` gives named
    tensors with one row for each real target.
    """

    def step(self, number: int) -> Step:
        """A pure function of the seed and of `number`, which counts from 0."""

    def validate(self, runner: Runner) -> dict[str, float]:
        """Scores on held-out examples, each counted once on any number of ranks."""

    def validation_score(self, scores: dict[str, float]) -> float | None:
        """A run ends with the weights of highest merit; with None, the last ones."""


SAMPLE_STEPS = 32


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
    is_per_example: bool = False

    def fix_shapes(
        self, draft: Callable[[int], GlobalBatch], longest: tuple[int, int]
    ) -> np.ndarray:
        """Size the packs from a sample of the steps that `draft` gives. Returns their `limit`."""
        text, regions = self.longest = longest
        first = draft(0)
        self.worst = worst = first.group * np.array([max(text + regions, 1), text, regions, 1, 0])
        worst[4] = 1 if first.is_per_example else text + regions
        self._check_fits(int(worst[0]))
        # One step from each of the first rounds: steps of one round are too much alike.
        steps = [draft(number * ROUND).usage for number in range(SAMPLE_STEPS)]
        self.limit = fit_limit(steps, self.sharding.ranks, self.sharding.tokens_per_pack)
        self.is_per_example = first.is_per_example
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
