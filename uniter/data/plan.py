"""Which examples each step trains on: a pure function of the seed and the step's number."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Self

import numpy as np

from uniter.data.corpus import Corpus
from uniter.data.order import ExampleOrder
from uniter.errors import UniterError

ROUND = 32  # steps whose examples are drawn together, and dealt out to even up their tokens


@dataclass(frozen=True)
class Pairs:
    """[n] each: examples of a corpus, and the examples whose images are shown with them."""

    examples: np.ndarray
    shown: np.ndarray

    def take(self, which: np.ndarray | slice) -> Self:
        return type(self)(self.examples[which], self.shown[which])

    def lengths(self, corpus: Corpus) -> np.ndarray:
        return corpus.text_lengths[self.examples] + corpus.region_counts[self.shown]


class PairStream:
    """A corpus's examples without end, a share of them shown with a wrong image."""

    def __init__(self, corpus: Corpus, mismatch: float, seed: list[int]) -> None:
        if mismatch:
            check_has_negatives(corpus)
        self.corpus, self._mismatch, self._seed = corpus, mismatch, seed
        self._order = ExampleOrder(corpus.image_ids, [*seed, 1], others=mismatch > 0)
        self._round = lru_cache(maxsize=1)(self._deal_round)

    def take(self, start: int, count: int) -> Pairs:
        """These positions of the stream, sorted by lane."""
        draws = self._order.take(start, count)
        wrong = np.random.default_rng([*self._seed, 2, start]).random(count) < self._mismatch
        shown = np.where(wrong, draws.others, draws.examples)
        by_lane = np.argsort(draws.lanes.astype(np.uint8), kind="stable")  # a radix sort
        return Pairs(draws.examples, shown).take(by_lane)

    def step(self, number: int, size: int) -> Pairs:
        """The stream's next `size` examples, give or take a round, with a steady token count."""
        pairs, hands = self._round(number // ROUND, size)
        return pairs.take(hands[number % ROUND])

    def _deal_round(self, number: int, size: int) -> tuple[Pairs, np.ndarray]:
        pairs = self.take(number * ROUND * size, ROUND * size)
        rng = np.random.default_rng([*self._seed, 3, number])
        return pairs, deal(pairs.lengths(self.corpus), ROUND, rng)


def check_has_negatives(corpus: Corpus) -> None:
    if corpus.image_ids[0] == corpus.image_ids[-1]:
        raise UniterError(
            f"A split of {corpus.data} has only one image, so no caption can be shown with a "
            "wrong one. Give it two or more."
        )


def deal(lengths: np.ndarray, hands: int, rng: np.random.Generator) -> np.ndarray:
    """Indices [hands, n / hands], ascending in each hand, whose lengths have near-equal sums."""
    tiers = _longest_first(lengths, rng.random(len(lengths))).reshape(-1, hands)
    totals = np.zeros(hands, np.int64)
    # Of each tier, the longest goes to the hand that has least so far. A tier of equal lengths
    # leaves that order as it is, so the tiers up to the next uneven one are dealt together.
    uneven = np.flatnonzero(lengths[tiers[:, 0]] != lengths[tiers[:, -1]])
    for start, stop in pairwise(np.unique([0, *(uneven + 1), len(tiers)]).tolist()):
        run = tiers[start:stop]
        run[:, np.argsort(totals, kind="stable")] = run.copy()
        totals += lengths[run[-1]]
    return np.sort(rng.permutation(tiers.T), axis=1)


def _longest_first(lengths: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """`np.lexsort([lots, -lengths])`, by NumPy's far quicker vectorised sort and radix sort."""
    order = np.argsort(lots)
    if not np.diff(lots[order]).all():
        order = np.argsort(lots, kind="stable")
    shortfall = lengths.max() - lengths[order]
    return order[np.argsort(shortfall.astype(np.min_scalar_type(shortfall.max())), kind="stable")]


class Mixture:
    """Draws one of several streams for each step, in proportion to their weights."""

    def __init__(self, weights: list[float], steps: int, seed: list[int]) -> None:
        shares = np.array(weights) / sum(weights)
        self._streams = np.random.default_rng(seed).choice(len(shares), steps, p=shares)
        self.counts = np.bincount(self._streams, minlength=len(shares))
        self._turns = np.empty(steps, np.int64)
        for stream in range(len(shares)):
            own = np.flatnonzero(self._streams == stream)
            self._turns[own] = np.arange(len(own))

    def __getitem__(self, step: int) -> tuple[int, int]:
        """The step's stream, and how many steps that stream has had before."""
        return int(self._streams[step]), int(self._turns[step])
