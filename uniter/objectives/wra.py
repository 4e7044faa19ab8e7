"""Word-region alignment: the optimal transport distance between words and regions."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uniter.batch import Layout
from uniter.ops.ipot import ipot
from uniter.ops.kernels import ipot_fits

WEIGHT = 0.1


def costs(states: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, H] -> cosine costs [sequences, words, regions], and the masks of both sides.

    CLS and SEP count as words.
    """
    directions = F.normalize(states, dim=1, eps=1e-5)
    words, is_word = layout.text(directions)
    regions, is_region = layout.regions(directions)
    return 1 - words @ regions.mT, is_word, is_region


def distances(
    states: Tensor, layout: Layout, kernels: bool = False, compiled: bool = False
) -> Tensor:
    """[tokens, H] -> [sequences]. This takes the encoder's path: kernels, compiled, or eager."""
    if kernels and ipot_fits(layout.capacity.longest_text, layout.capacity.longest_regions):
        return _fused_distances(states, layout)
    # IPOT multiplies fifty times over, which half precision does not survive.
    with torch.autocast("cuda" if states.is_cuda else "cpu", enabled=False):
        cost, is_word, is_region = costs(states.float(), layout)
        plan = ipot(cost, is_word, is_region, compiled=(compiled or kernels) and states.is_cuda)
        return (cost * plan).sum((1, 2))


def _fused_distances(states: Tensor, layout: Layout) -> Tensor:
    from uniter.ops.kernels.cosines import cosines
    from uniter.ops.kernels.ipot import ipot

    cost = 1 - cosines(states, layout)
    is_word = torch.arange(cost.shape[1], device=cost.device) < layout.text_lengths[:, None]
    is_region = torch.arange(cost.shape[2], device=cost.device) < layout.region_counts[:, None]
    return (cost * ipot(cost, is_word, is_region)).sum((1, 2))


def loss(distances: Tensor, matches: Tensor) -> Tensor:
    """[B] each -> [B]. Matches are pulled together, and mismatches pushed apart."""
    return torch.where(matches == 1, distances, -distances)


def accuracy(distances: np.ndarray, matches: np.ndarray) -> float:
    """How often a matching pair is nearer than a mismatched one, over all such comparisons."""
    near, far = distances[matches == 1], np.sort(distances[matches == 0])
    farther = len(far) - np.searchsorted(far, near, side="right")
    return float(farther.sum() / max(len(near) * len(far), 1))
