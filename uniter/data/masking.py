"""Choosing words or regions to mask. A step masks one or the other, never both."""

import numpy as np

from uniter.batch import starts_of
from uniter.data.tokens import Vocabulary

PROBABILITY = 0.15


def mask_words(
    input_ids: np.ndarray, lengths: np.ndarray, vocabulary: Vocabulary, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Corrupt `[CLS] text [SEP]` sequences laid end to end. Returns them, and the chosen places.

    A chosen word becomes MASK (80%), a random word (10%) or stays. If chance picks none in a text,
    its first word becomes MASK.
    """
    starts = starts_of(lengths)
    chosen = rng.random(len(input_ids)) < PROBABILITY
    chosen[starts] = chosen[starts + lengths - 1] = False
    fate = rng.random(len(input_ids))
    forced = starts[~np.logical_or.reduceat(chosen, starts)] + 1
    chosen[forced], fate[forced] = True, 0

    corrupted = input_ids.copy()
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
