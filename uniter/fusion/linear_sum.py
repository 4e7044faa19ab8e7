"""The sum of a linear map of each modality."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from uniter.fusion.base import FeatureFusion


class LinearSum(FeatureFusion):
    """sum_m W_m x_m + b."""

    def __init__(self, input_dims: Sequence[int], output_dim: int) -> None:
        super().__init__(input_dims, output_dim)
        self.projections = nn.ModuleList(
            nn.Linear(width, output_dim, bias=m == 0) for m, width in enumerate(input_dims)
        )

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        return reduce(torch.add, (W(x) for W, x in zip(self.projections, inputs, strict=True)))
