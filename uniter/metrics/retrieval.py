"""Recall at 1, 5 and 10, in both directions."""

from statistics import fmean

import numpy as np

CUTS = (1, 5, 10)


def recalls(
    scores: np.ndarray, owners: np.ndarray, text_scores: np.ndarray | None = None
) -> dict[str, float]:
    """Ties count against the model, and so does NaN. Any of an image's captions will do.

    Args:
        scores: [images, captions].
        owners: [captions], each one's image.
        text_scores: [images, captions], if an image ranks captions by other scores.
    """
    true = scores[owners, np.arange(len(owners))]
    image_ranks = len(scores) - 1 - (scores < true).sum(0)
    text_ranks = np.empty(len(scores), int)
    for image, row in enumerate(scores if text_scores is None else text_scores):
        own = owners == image
        text_ranks[image] = np.count_nonzero(~(row[~own] < row[own].max()))
    found = {
        f"{target}_r@{k}": float((ranks < k).mean())
        for target, ranks in (("image", image_ranks), ("text", text_ranks))
        for k in CUTS
    }
    return found | {"mean_recall": fmean(found.values())}
