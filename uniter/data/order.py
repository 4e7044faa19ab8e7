"""An endless shuffled order of a corpus, which reads a large store almost sequentially.

A large corpus is cut into `LANES` runs of examples. The order takes one example from each lane in
turn, and each lane moves a window over its images, in shuffled blocks. Ranks get whole lanes, so a
node reads only its share of the store, and reads an image once for all its captions and for its
use as a negative. A corpus that fits in the windows is one lane, shuffled uniformly.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LANES = 64
WINDOW = 512  # images per lane: about 5 GB of features over all lanes, at the paper's sizes
BLOCK = 32  # images that lie together on disk
LARGE = 100_000  # examples, from which the next epoch is shuffled while this one trains
LEAD = 0.2  # of an epoch: how long before its end that starts

_background = ThreadPoolExecutor(1, thread_name_prefix="shuffle")


class Draws(NamedTuple):
    """[n] each: examples, their lanes, and for each an example of another, random image."""

    examples: np.ndarray
    lanes: np.ndarray
    others: np.ndarray


@dataclass(frozen=True)
class _Epoch:
    examples: np.ndarray  # lane after lane
    others: np.ndarray


class ExampleOrder:
    """Position p is a pure function of `seed`. Each epoch holds each example once."""

    def __init__(self, images: np.ndarray, seed: list[int], others: bool = True) -> None:
        """
        Args:
            images: each example's row in the store, ascending.
            others: whether to draw them. If not, each example stands for its own other, which
                saves half of the time and memory.
        """
        self._images, self._seed, self._has_others = images, seed, others
        self._image_count = np.count_nonzero(images[1:] != images[:-1]) + 1
        self._lanes = LANES if self._image_count > LANES * WINDOW else 1
        self._sizes = (len(images) - np.arange(self._lanes) - 1) // self._lanes + 1
        self._lane_starts = np.cumsum(self._sizes) - self._sizes
        self._epochs: dict[int, Callable[[], _Epoch]] = {}

    def take(self, start: int, count: int) -> Draws:
        size = len(self._images)
        epochs, places = np.divmod(start + np.arange(count), size)
        depths, lanes = np.divmod(places, self._lanes)
        parts = np.split(self._lane_starts[lanes] + depths, np.flatnonzero(np.diff(epochs)) + 1)
        examples, others = [], []
        for number, slots in enumerate(parts, int(epochs[0])):
            epoch = self._epoch(number)
            examples.append(epoch.examples[slots])
            others.append(epoch.others[slots])
        is_near_end = places[-1] + count >= (1 - LEAD) * size
        if size >= LARGE and is_near_end and number + 1 not in self._epochs:
            self._epochs[number + 1] = _background.submit(self._shuffle, number + 1).result
        return Draws(np.concatenate(examples), lanes, np.concatenate(others))

    def _epoch(self, number: int) -> _Epoch:
        """Forgets all but this one and the next."""
        kept = self._epochs = {
            n: self._epochs[n] for n in self._epochs.keys() & {number, number + 1}
        }
        epoch = kept[number]() if number in kept else self._shuffle(number)
        kept[number] = lambda: epoch
        return epoch

    def _shuffle(self, epoch: int) -> _Epoch:
        """Mostly in place and in int32, because every rank does this for millions of examples."""
        rng, count = np.random.default_rng([*self._seed, epoch]), self._image_count
        size = len(self._images)
        firsts = np.flatnonzero(np.r_[True, self._images[1:] != self._images[:-1]]).astype(np.int32)
        captions = np.diff(firsts, append=np.int32(size))

        visit = self._visit(firsts, rng)
        place = np.empty(count, np.int32)
        place[visit] = np.arange(count, dtype=np.int32)
        place = place.repeat(captions)

        window, drift = (WINDOW, 1 / WINDOW) if self._lanes > 1 else (count, 0.0)
        keys = place * drift
        for lane, own in enumerate(np.split(keys, self._lane_starts[1:])):
            own += lane * (count + 1)
            own += rng.random(len(own))
        examples = np.argsort(keys).astype(np.int32)
        del keys, own
        if not self._has_others:
            return _Epoch(examples, examples)

        others = place[examples]
        others += rng.integers(1, max(window, 2), size)
        others = visit[np.mod(others, count, out=others)]
        caption = rng.integers(captions[others]).astype(np.int32)
        return _Epoch(examples, firsts[others] + caption)

    def _visit(self, firsts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The images in the order of their turns: by lane, then in shuffled blocks."""
        keys = rng.random(len(firsts) // BLOCK + 1).repeat(BLOCK)[: len(firsts)]
        for lane, own in enumerate(np.split(keys, firsts.searchsorted(self._lane_starts[1:]))):
            own += lane
        return np.argsort(keys, kind="stable").astype(np.int32)
