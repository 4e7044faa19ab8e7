"""Word-region alignment: the optimal transport distance between words and regions."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uniter.batch import Layout, PackedBatch
from uniter.data.packing import Targets
from uniter.objectives.base import Objective
from uniter.ops.ipot import ipot
from uniter.ops.kernels import ipot_fits


class WordRegionAlignment(Objective):
    """Pulls the words and regions of ITM's matches together, and pushes its mismatches apart."""

    head, host, weight = None, "itm", 0.1
    reads_all_states = True

    def predict(self, model: Any, states: Tensor, layout: Layout) -> Tensor:
        encoder = model.uniter.encoder
        return distances(states, layout, encoder.uses_kernels, encoder.is_compiled)

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return torch.where(labels == 1, predictions, -predictions)

    def outcomes(self, predictions: Tensor, targets: Targets, batch: PackedBatch) -> Tensor:
        return torch.stack([predictions, targets.labels.float()], dim=1)

    def accuracy(self, outcomes: np.ndarray) -> float:
        """Return how often a matching pair is nearer than a mismatched one."""
        distance, is_match = outcomes.T
        near, far = distance[is_match == 1], np.sort(distance[is_match == 0])
        farther = len(far) - np.searchsorted(far, near, side="right")
        return float(farther.sum() / max(len(near) * len(far), 1))


def costs(states: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cosine costs [sequences, words, regions] of states [tokens, H], and both masks.

    CLS and SEP count as words.
    """
    directions = F.normalize(states, dim=1, eps=1e-5)
    words, is_word = layout.text(directions)
    regions, is_region = layout.regions(directions)
    return 1 - words @ regions.mT, is_word, is_region


def distances(
    states: Tensor, layout: Layout, kernels: bool = False, compiled: bool = False
) -> Tensor:
    """Return the transport distances [sequences] of states [tokens, H], on the encoder's path."""
    if kernels and ipot_fits(layout.capacity.longest_text, layout.capacity.longest_regions):
        return _fused_distances(states, layout)
    # IPOT multiplies fifty times over, which half precision does not survive.
    with torch.autocast("cuda" if states.is_cuda else "cpu", enabled=False):
        cost, is_word, is_region = costs(states.float(), layout)
        plan = ipot(cost, is_word, is_region, compiled=(compiled or kernels) and states.is_cuda)
        return (cost * plan).sum((1, 2))


def _fused_distances(states: Tensor, layout: Layout) -> Tensor:
    from uniter.ops.kernels.ipot import cosines, ipot

    cost = 1 - cosines(states, layout)
    is_word = torch.arange(cost.shape[1], device=cost.device) < layout.text_lengths[:, None]
    is_region = torch.arange(cost.shape[2], device=cost.device) < layout.region_counts[:, None]
    return (cost * ipot(cost, is_word, is_region)).sum((1, 2))
