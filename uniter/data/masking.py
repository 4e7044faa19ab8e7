"""Choosing words or regions to mask. A step masks one or the other, never both."""

import numpy as np

from uniter.batch import ranges, starts_of
from uniter.data.corpus import Text
from uniter.data.tokens import Vocabulary

PROBABILITY = 0.15


def mask_words(
    text: Text, vocabulary: Vocabulary, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the corrupted ids, and the mask of the chosen places.

    A chosen word becomes MASK (80%), a random word (10%) or stays. If chance picks none in a
    segment, its first word becomes MASK.
    """
    words = ranges(text.word_starts, text.word_counts)
    chosen = np.zeros(len(text.input_ids), bool)
    chosen[words] = rng.random(len(words)) < PROBABILITY
    fate = rng.random(len(chosen))
    forced = text.word_starts[~np.logical_or.reduceat(chosen, text.word_starts)]
    chosen[forced], fate[forced] = True, 0

    corrupted = text.input_ids.copy()
    corrupted[chosen & (fate < 0.8)] = vocabulary.mask
    swapped = chosen & (fate >= 0.9)
    corrupted[swapped] = rng.choice(vocabulary.words, swapped.sum())
    return corrupted, chosen


def mask_regions(counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Choose among the regions of images laid end to end, at least one in each image."""
    starts = starts_of(counts)
    chosen = rng.random(counts.sum()) < PROBABILITY
    unlucky = ~np.logical_or.reduceat(chosen, starts)
    chosen[starts[unlucky] + rng.integers(counts[unlucky])] = True
    return chosen
