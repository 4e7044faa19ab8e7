"""The step plan, which chooses each step's examples as a pure function of seed and step.

`Mixture` picks a step's stream. That `PairStream` takes examples from an endless shuffled
`ExampleOrder`, and `deal` spreads them over the steps so that all have about as many tokens.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from uniter.data.corpus import Corpus
from uniter.errors import UniterError

ROUND = 32  # steps whose examples are drawn together, and dealt out to even up their tokens
LANES = 64
WINDOW = 512  # images per lane: about 5 GB of features over all lanes, at the paper's sizes
BLOCK = 32  # images that lie together on disk
LARGE = 100_000  # examples, from which the next epoch is shuffled while this one trains
LEAD = 0.2  # of an epoch: how long before its end that starts

type _Epoch = tuple[np.ndarray, np.ndarray]  # examples and their others, lane after lane

_background = ThreadPoolExecutor(1, thread_name_prefix="shuffle")


class Draws(NamedTuple):
    """Examples [n], their lanes [n], and for each a random example of another image [n]."""

    examples: np.ndarray
    lanes: np.ndarray
    others: np.ndarray


class ExampleOrder:
    """An endless shuffled order of a corpus, which reads a large store almost sequentially.

    Each epoch holds each example once. A large corpus is cut into `LANES` runs of examples. The
    order takes one example from each lane in turn, and each lane moves a window over its images,
    in shuffled blocks. Ranks get whole lanes, so a node reads only its part of the store, and reads
    an image once for all its captions and for its use as a negative. A corpus that fits in the
    windows is one lane, shuffled uniformly.

    Args:
        images: each example's row in the store, ascending.
        others: whether to draw `Draws.others`. If not, they repeat the examples, which saves half
            of the time and memory.
    """

    def __init__(self, images: np.ndarray, seed: list[int], others: bool = True) -> None:
        self._images, self._seed, self._has_others = images, seed, others
        self._image_count = np.count_nonzero(images[1:] != images[:-1]) + 1
        self._lanes = LANES if self._image_count > LANES * WINDOW else 1
        sizes = (len(images) - np.arange(self._lanes) - 1) // self._lanes + 1
        self._lane_starts = np.cumsum(sizes) - sizes
        self._epochs: dict[int, Callable[[], _Epoch]] = {}

    def take(self, start: int, count: int) -> Draws:
        size = len(self._images)
        epochs, places = np.divmod(start + np.arange(count), size)
        depths, lanes = np.divmod(places, self._lanes)
        parts = np.split(self._lane_starts[lanes] + depths, np.flatnonzero(np.diff(epochs)) + 1)
        examples, others = [], []
        for number, sties in enumerate(parts, int(epochs[0])):
            epoch_examples, epoch_others = self._epoch(number)
            examples.append(epoch_examples[sties])
            others.append(epoch_others[sties])
        is_near_end = places[-1] + count >= (1 - LEAD) * size
        if size >= LARGE and is_near_end and number + 1 not in self._epochs:
            self._epochs[number + 1] = _background.submit(self._shuffle, number + 1).result
        return Draws(np.concatenate(examples), lanes, np.concatenate(others))

    def _epoch(self, number: int) -> _Epoch:
        """Return an epoch, and forget all others but the next."""
        self._epochs = {n: get for n, get in self._epochs.items() if n in (number, number + 1)}
        epoch = self._epochs[number]() if number in self._epochs else self._shuffle(number)
        self._epochs[number] = lambda: epoch
        return epoch

    def _shuffle(self, epoch: int) -> _Epoch:
        # This works in place and in int32, because every rank does it for millions of examples.
        rng, count = np.random.default_rng([*self._seed, epoch]), self._image_count
        size = len(self._images)
        firsts = np.flatnonzero(np.r_[True, self._images[1:] != self._images[:-1]]).astype(np.int32)
        captions = np.diff(firsts, append=np.int32(size))

        visit = self._image_order(firsts, rng)
        place = np.empty(count, np.int32)
        place[visit] = np.arange(count, dtype=np.int32)
        place = place.repeat(captions)

        window, drift = (WINDOW, 1 / WINDOW) if self._lanes > 1 else (count, 0.0)
        keys = place * drift
        for lane, lane_keys in enumerate(np.split(keys, self._lane_starts[1:])):
            lane_keys += lane * (count + 1)
            lane_keys += rng.random(len(lane_keys))
        examples = np.argsort(keys).astype(np.int32)
        del keys, lane_keys
        if not self._has_others:
            return examples, examples

        others = place[examples]
        others += rng.integers(1, max(window, 2), size)
        others = visit[np.mod(others, count, out=others)]
        caption = rng.integers(captions[others]).astype(np.int32)
        return examples, firsts[others] + caption

    def _image_order(self, firsts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the images in the order they are visited: by lane, then in shuffled blocks."""
        keys = rng.random(len(firsts) // BLOCK + 1).repeat(BLOCK)[: len(firsts)]
        first_images = firsts.searchsorted(self._lane_starts[1:])
        for lane, lane_keys in enumerate(np.split(keys, first_images)):
            lane_keys += lane
        return np.argsort(keys, kind="stable").astype(np.int32)


@dataclass(frozen=True)
class Pairs:
    """Examples [n] of a corpus, and the examples [n] whose images are shown with them."""

    examples: np.ndarray
    shown: np.ndarray

    def take(self, which: np.ndarray | slice) -> Self:
        return type(self)(self.examples[which], self.shown[which])

    def lengths(self, corpus: Corpus) -> np.ndarray:
        return corpus.text_lengths[self.examples] + corpus.region_counts[self.shown]


class PairStream:
    """An endless stream of a corpus's examples, the fraction `mismatch` with a wrong image."""

    def __init__(self, corpus: Corpus, mismatch: float, seed: list[int]) -> None:
        if mismatch:
            check_has_negatives(corpus)
        self.corpus, self._mismatch, self._seed = corpus, mismatch, seed
        self._order = ExampleOrder(corpus.image_ids, [*seed, 1], others=mismatch > 0)
        self._round = lru_cache(maxsize=1)(self._deal_round)

    def take(self, start: int, count: int) -> Pairs:
        """Return these positions of the stream, sorted by lane."""
        draws = self._order.take(start, count)
        wrong = np.random.default_rng([*self._seed, 2, start]).random(count) < self._mismatch
        shown = np.where(wrong, draws.others, draws.examples)
        by_lane = np.argsort(draws.lanes.astype(np.uint8), kind="stable")  # a radix sort
        return Pairs(draws.examples, shown).take(by_lane)

    def step(self, number: int, size: int) -> Pairs:
        """Return the `size` pairs of a step, whose token count is close to its neighbours'."""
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
    """Split n lengths into hands of near-equal sum. Return sorted indices [hands, n / hands]."""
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


def _longest_first(lengths: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Return `np.lexsort([ties, -lengths])`, by NumPy's far quicker vector and radix sorts."""
    order = np.argsort(ties)
    if not np.diff(ties[order]).all():
        order = np.argsort(ties, kind="stable")
    shortfall = lengths.max() - lengths[order]
    return order[np.argsort(shortfall.astype(np.min_scalar_type(shortfall.max())), kind="stable")]


class Mixture:
    """A random choice of one stream for each step, in proportion to their weights."""

    def __init__(self, weights: list[float], steps: int, seed: list[int]) -> None:
        probabilities = np.array(weights) / sum(weights)
        self._streams = np.random.default_rng(seed).choice(len(weights), steps, p=probabilities)
        self.counts = np.bincount(self._streams, minlength=len(weights))
        self._turns = np.empty(steps, np.int64)
        for stream, count in enumerate(self.counts):
            self._turns[self._streams == stream] = np.arange(count)

    def __getitem__(self, step: int) -> tuple[int, int]:
        """Return the step's stream, and how many steps that stream has had before."""
        return int(self._streams[step]), int(self._turns[step])
