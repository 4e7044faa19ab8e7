"""Concatenation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uniter.fusion.base import FeatureFusion


class Concat(FeatureFusion):
    """[x_1; ...; x_M], through a linear layer unless it is already `output_dim` wide."""

    def __init__(self, input_dims: Sequence[int], output_dim: int) -> None:
        super().__init__(input_dims, output_dim)
        width = sum(input_dims)
        self.projection = nn.Identity() if width == output_dim else nn.Linear(width, output_dim)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        return self.projection(torch.cat(inputs, 1))
