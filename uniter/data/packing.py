"""Cutting a step into packs for all ranks, and choosing how large packs are.

A step's `usage` is [examples, 5]: what each example takes of a pack's tokens, text, regions,
sequences and targets. A `limit` is [5], what one pack holds of each.
"""

from itertools import count

import numpy as np

# Rows to spare in a pack, in standard deviations of what packs hold. A step that overflows is
# still right, but takes one more pack on each rank.
HEADROOM = 3.0
ALIGNMENT = 16


def cut(usage: np.ndarray, ranks: int, limit: np.ndarray, at_least: int = 1) -> np.ndarray:
    """Bounds [ranks * packs + 1] of the fewest packs per rank that stay within `limit`.

    Examples keep their order, and packs get near-equal numbers of tokens. Some may be empty.
    """
    if (usage > limit).any():
        raise ValueError(f"One example takes {usage.max(0)}, more than a whole pack: {limit}")
    middles = np.cumsum(usage[:, 0]) - usage[:, 0] / 2
    total = usage.sum(0)
    for packs in count(max(at_least, int(np.ceil((total / limit.clip(min=1) / ranks).max())))):
        bounds = np.searchsorted(middles, np.linspace(0, total[0], ranks * packs + 1))
        if (_held(usage, bounds) <= limit).all():
            break
    return bounds


def token_limit(tokens: int) -> np.ndarray:
    return np.array([tokens, *[np.inf] * 4])


def fit_limit(
    steps: list[np.ndarray], ranks: int, max_tokens: int, headroom: float = HEADROOM
) -> np.ndarray:
    """The least limit under which nearly every step like these takes the same number of packs.

    `steps` holds the usage of each sample step.
    """
    loose = token_limit(max_tokens)
    packs = max((len(cut(usage, ranks, loose)) - 1) // ranks for usage in steps)
    fullest = np.array([_held(usage, cut(usage, ranks, loose, packs)).max(0) for usage in steps])
    needed = np.maximum(fullest.max(0), fullest.mean(0) + headroom * fullest.std(0))
    return np.minimum(np.ceil(needed / ALIGNMENT) * ALIGNMENT, loose).astype(np.int64)


def _held(usage: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """[packs, 5]"""
    return np.diff(np.pad(usage.cumsum(0), [(1, 0), (0, 0)])[bounds], axis=0)
