"""Low-rank multimodal fusion (Liu et al., 2018)."""

from collections.abc import Sequence
from functools import reduce

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from uniter.fusion.base import FeatureFusion


class LowRankFusion(FeatureFusion):
    """sum_r w_r * prod_m [x_m; 1] U_mr + b: a TFN whose weights have rank `rank`.

    The product over modalities comes first. Summing first, as the paper's Equation 6 does,
    collapses to rank one.
    """

    def __init__(
        self, input_dims: Sequence[int], output_dim: int, *, rank: PositiveInt = 4
    ) -> None:
        super().__init__(input_dims, output_dim)
        self.rank = rank
        self.factors = nn.ModuleList(
            Factor(width, rank * output_dim, share=1 / len(input_dims)) for width in input_dims
        )
        self.weight = nn.Parameter(torch.empty(rank))
        self.bias = nn.Parameter(torch.empty(output_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.rank**-0.5)
        nn.init.zeros_(self.bias)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        product = reduce(torch.mul, (U(x) for U, x in zip(self.factors, inputs, strict=True)))
        return (product.unflatten(1, (self.rank, -1)) * self.weight[:, None]).sum(1) + self.bias


class Factor(nn.Linear):
    """U_mr for all r, in one GEMM. The bias is the row that the appended 1 would meet.

    Inputs of unit variance start with outputs of unit variance, of which they cause only `share`.
    Without a large bias, a product of factors is nearly all its highest-order term, which is noise.
    """

    def __init__(self, in_features: int, out_features: int, share: float) -> None:
        self.sharding = share
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=(self.sharding / self.in_features) ** 0.5)
        nn.init.normal_(self.bias, std=(1 - self.sharding) ** 0.5)
