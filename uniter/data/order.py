"""An endless shuffled order of a corpus, which reads a large store almost sequentially.

A large corpus is cut into `LANES` runs of examples. The order takes one example from each lane in
turn, and each lane moves a window over its images, in shuffled blocks. Ranks get whole lanes, so a
node reads only its share of the store, and reads an image once for all its captions and for its
use as a negative. A corpus that fits in the windows is one lane, shuffled uniformly.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

LANES = 64
WINDOW = 512  # images per lane: about 5 GB of features over all lanes, at the paper's sizes
BLOCK = 32  # images that lie together on disk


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

    def __init__(self, images: np.ndarray, seed: list[int]) -> None:
        """`images` is each example's row in the store, ascending."""
        self._images, self._seed = images, seed
        self._image_count = np.count_nonzero(np.diff(images)) + 1
        self._lanes = LANES if self._image_count > LANES * WINDOW else 1
        self._sizes = (len(images) - np.arange(self._lanes) - 1) // self._lanes + 1
        self._lane_starts = np.cumsum(self._sizes) - self._sizes
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def take(self, start: int, count: int) -> Draws:
        epochs, places = np.divmod(start + np.arange(count), len(self._images))
        depths, lanes = np.divmod(places, self._lanes)
        parts = np.split(self._lane_starts[lanes] + depths, np.flatnonzero(np.diff(epochs)) + 1)
        examples, others = [], []
        for number, slots in enumerate(parts, int(epochs[0])):
            epoch = self._epoch(number)
            examples.append(epoch.examples[slots])
            others.append(epoch.others[slots])
        return Draws(np.concatenate(examples), lanes, np.concatenate(others))

    def _shuffle(self, epoch: int) -> _Epoch:
        rng, count = np.random.default_rng([*self._seed, epoch]), self._image_count
        is_first = np.diff(self._images, prepend=-1) != 0
        image = np.cumsum(is_first) - 1
        lane = np.repeat(np.arange(self._lanes), self._sizes)

        block_keys = rng.random(count // BLOCK + 1).repeat(BLOCK)[:count]
        visit = np.argsort(lane[is_first] + block_keys, kind="stable")
        place = np.argsort(visit)[image]

        window, drift = (WINDOW, 1 / WINDOW) if self._lanes > 1 else (count, 0)
        keys = lane * (count + 1) + place * drift + rng.random(len(image))
        examples = np.argsort(keys)
        others = visit[(place[examples] + rng.integers(1, max(window, 2), len(image))) % count]
        firsts = np.flatnonzero(is_first)
        others = firsts[others] + rng.integers(np.diff(firsts, append=len(image))[others])
        return _Epoch(examples.astype(np.int32), others.astype(np.int32))
