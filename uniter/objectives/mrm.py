"""Masked region modelling: recover a hidden region's feature (MRFR) or class (MRC, MRC-KL)."""

from collections import OrderedDict
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.batch import PackedBatch, starts_of
from uniter.data.corpus import Text
from uniter.data.packing import GlobalBatch, Targets
from uniter.data.sequences import Sequences
from uniter.model.config import UniterConfig
from uniter.model.layers import mlp
from uniter.objectives.base import Objective


class MaskedRegionModelling(Objective):
    """The base of objectives that mask regions, and predict the store's array `labels` for them."""

    masks = "regions"
    labels: str

    def make_targets(
        self, sequences: Sequences, text: Text, is_match: np.ndarray, rng: np.random.Generator
    ) -> GlobalBatch:
        chosen = mask_regions(sequences.region_counts, self.masking.regions, rng)
        masked, (_, region_rows) = replace(sequences, masked_regions=chosen), sequences.rows
        return GlobalBatch.per_token(masked, region_rows[chosen], self.labels)


class FeatureRegression(MaskedRegionModelling):
    head, labels = "feat_regress", "features"

    def build_head(self, config: UniterConfig) -> nn.Module:
        return MrfrHead(config)

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return (predictions - labels).square().mean(1)

    def outcomes(self, predictions: Tensor, targets: Targets, batch: PackedBatch) -> Tensor:
        """Tell whether each prediction is nearer to its region than to the image's others."""
        layout = batch.layout
        region = (layout.source[targets.rows] - layout.capacity.text).clamp(min=0)
        slots = torch.arange(layout.capacity.regions, device=region.device)
        image = torch.searchsorted(layout.region_counts.cumsum(0), slots, right=True)
        distances = torch.cdist(predictions, batch.region_features.to(predictions.dtype))
        return distances.masked_fill(image[region, None] != image, torch.inf).argmin(1) == region


class RegionClassification(MaskedRegionModelling):
    """Predicts the detector's likeliest class for a region, other than the background."""

    head, labels = "region_classifier", "soft_labels"
    needs_soft_labels = True

    def build_head(self, config: UniterConfig) -> nn.Module:
        net = mlp(config, config.hidden_size, config.num_region_classes)
        return nn.Sequential(OrderedDict(net=net))  # the name is the original's

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return super().loss(predictions, _best_object(labels))

    def outcomes(self, predictions: Tensor, targets: Targets, batch: PackedBatch) -> Tensor:
        return _best_object(predictions) == _best_object(targets.labels)


class RegionClassificationKl(RegionClassification):
    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return KL(detector ‖ model), divided by the number of classes.

        That division is the original's, and the paper's mix of objectives was tuned with it.
        """
        log_probabilities = predictions.log_softmax(1)
        return F.kl_div(log_probabilities, labels.to(predictions.dtype), reduction="none").mean(1)


def mask_regions(counts: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Choose among the regions of images laid end to end, at least one in each image."""
    starts = starts_of(counts)
    chosen = rng.random(counts.sum()) < rate
    has_none = ~np.logical_or.reduceat(chosen, starts)
    chosen[starts[has_none] + rng.integers(counts[has_none])] = True
    return chosen


class MrfrHead(nn.Module):
    """MRFR's head. The model ties `projection` to the region embeddings' `img_linear.weight`."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.net = mlp(config, width)
        # Not named `weight`: on tying one of those, transformers resizes `bias` to its rows.
        self.projection = nn.Parameter(torch.empty(width, config.feature_size))
        self.bias = nn.Parameter(torch.zeros(config.feature_size))

    def forward(self, states: Tensor) -> Tensor:
        """Map states [K, H] to features [K, feature_size]."""
        return torch.addmm(self.bias, self.net(states), self.projection)


def _best_object(scores: Tensor) -> Tensor:
    return scores[:, 1:].argmax(1) + 1
