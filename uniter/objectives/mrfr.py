"""Masked region feature regression: recover the feature of a masked region."""

import torch
from torch import Tensor, nn

from uniter.batch import PackedBatch
from uniter.model.config import UniterConfig
from uniter.model.layers import mlp


class MrfrHead(nn.Module):
    """The model ties `projection` to the region embeddings' `img_linear.weight`."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.net = mlp(config, width)
        # Not named `weight`: on tying one of those, transformers resizes `bias` to its rows.
        self.projection = nn.Parameter(torch.empty(width, config.feature_size))
        self.bias = nn.Parameter(torch.zeros(config.feature_size))

    def forward(self, states: Tensor) -> Tensor:
        """[K, H] -> features [K, feature_size]."""
        return torch.addmm(self.bias, self.net(states), self.projection)


def loss(predictions: Tensor, features: Tensor) -> Tensor:
    """[K, feature_size] each -> [K], the squared error averaged over the feature's width."""
    return (predictions - features).square().mean(1)


def correct(predictions: Tensor, rows: Tensor, batch: PackedBatch) -> Tensor:
    """[K]: is each prediction nearest to its own region, among the regions of its image?"""
    layout, device = batch.layout, rows.device
    own = (layout.source[rows] - layout.capacity.text).clamp(min=0)
    slots = torch.arange(layout.capacity.regions, device=device)
    image = torch.searchsorted(layout.region_counts.cumsum(0), slots, right=True)
    distances = torch.cdist(predictions, batch.region_features.to(predictions.dtype))
    return distances.masked_fill(image[own, None] != image, torch.inf).argmin(1) == own
