"""What the similarities of embeddings pick out for the joint model: candidates and negatives."""

from collections.abc import Callable

import numpy as np
import torch

# Puts a pair that missed the shortlist below every pair that made it.
PASSED_OVER = 1000.0


def rerank(
    similarities: np.ndarray, joint: Callable[[np.ndarray, np.ndarray], np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The scores [images, captions] by which captions rank images, and images rank captions.

    Args:
        joint: the joint model's logits for pairs, given as their images and their captions.
        size: of each query's shortlist.
    """
    values = torch.from_numpy(similarities)
    listed = [
        torch.zeros_like(values, dtype=torch.bool)
        .scatter_(axis, values.topk(min(size, values.shape[axis]), axis).indices, True)
        .numpy()
        for axis in (0, 1)
    ]
    pairs = (listed[0] | listed[1]).nonzero()
    full = similarities.copy()
    full[pairs] += joint(*pairs)
    for_captions, for_images = (np.where(own, full, similarities - PASSED_OVER) for own in listed)
    return for_captions, for_images


def hard_negatives(
    similarities: np.ndarray, owners: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """[examples, 2, count]: those whose image, and those whose caption, each example might take
    for its own. They are drawn from the softmax of `similarities` [images, captions], since the
    very nearest is too often a fair match. -1 where too few examples have another of `owners`.
    """
    wrong = np.where(owners[:, None] == owners, -np.inf, similarities)
    sides = np.stack([wrong.T, wrong], axis=1)
    sides = np.pad(sides, [(0, 0), (0, 0), (0, count)], constant_values=-np.inf)
    drawn = torch.from_numpy(sides + rng.gumbel(size=sides.shape)).topk(count)
    return torch.where(drawn.values.isfinite(), drawn.indices, -1).numpy()
