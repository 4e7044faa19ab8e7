"""Fusions by outer product: the tensor fusion network and its low-rank form.

Adam moves all weights about equally far, so products of modalities would soon swamp the unimodal
terms, and overfit. Both fusions therefore start as a sum of those terms, and leave it slowly.
"""

import math
import os
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from transformers import initialization as init

from uniter.errors import UniterError
from uniter.fusion.base import FeatureFusion

DEFAULT_WEIGHTS = 1 << 22
FULL_RATE_FEATURES = 16  # past this many in TFN's outer product, its rate falls in proportion
UNIMODAL_GAIN = 32  # how many times faster LMF's unimodal terms grow than its full product
TRAINING_BYTES = 16  # for each weight: itself, its gradient and Adam's two moments, in float32
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class TensorFusion(FeatureFusion):
    """The tensor fusion network (Zadeh et al., 2017): a linear map of z_1 x ... x z_M.

    The outer product is of all z_m = [x_m; 1]. Inputs wider than `max_width` are first projected
    down to it. The default is the largest width that keeps `weight` within `DEFAULT_WEIGHTS`.

    Attributes:
        axes: the modalities from narrowest to widest.
        weight: [output_dim, *(width + 1 for each of `axes`)].
        split: the axes from here on form an outer product, which is multiplied by `weight`.
            The other axes are then contracted one by one. The split minimises the intermediates.
        rate_multiplier: the share of the learning rate that `weight` and `bias` should get.
    """

    def __init__(
        self,
        input_dims: Sequence[int],
        output_dim: int,
        *,
        max_width: PositiveInt | None = None,
        memory_gib: PositiveFloat | None = None,
    ) -> None:
        super().__init__(input_dims, output_dim)
        max_width = max_width or _default_max_width(input_dims, output_dim)
        self.axes = sorted(range(len(input_dims)), key=lambda m: input_dims[m])
        sizes = [min(input_dims[m], max_width) + 1 for m in self.axes]
        _check_memory(sizes, output_dim, memory_gib or _memory_gib())
        self.features = math.prod(sizes)
        # An input with no projection to learn in would lose what a slow, narrow `weight` drops.
        is_narrow = output_dim < sum(d for d in input_dims if d <= max_width)
        self.rate_multiplier = 1 if is_narrow else min(1, FULL_RATE_FEATURES / self.features)
        self.split = min(
            range(len(sizes)),
            key=lambda k: output_dim * math.prod(sizes[:k]) + math.prod(sizes[k:]),
        )
        self.projections = nn.ModuleList(
            nn.Linear(d, max_width) if d > max_width else nn.Identity() for d in input_dims
        )
        self.weight = nn.Parameter(torch.empty(output_dim, *sizes))
        self.bias = nn.Parameter(torch.empty(output_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        weight = torch.zeros_like(self.weight)
        for axis, size in enumerate(weight.shape[1:]):
            index = [slice(-1) if other == axis else -1 for other in range(len(self.axes))]
            weight[:, *index].normal_(std=(size - 1) ** -0.5)  # where the others give their 1
        init.copy_(self.weight, weight)  # which spares a weight that transformers has loaded
        nn.init.zeros_(self.bias)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        z = [F.pad(self.projections[m](inputs[m]), (0, 1), value=1) for m in self.axes]
        product = reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), z[self.split :])
        fused = F.linear(product, self.weight.view(-1, product.shape[1]))
        for vector in reversed(z[: self.split]):
            fused = (fused.unflatten(1, (-1, vector.shape[1])) * vector[:, None]).sum(2)
        return fused + self.bias


class LowRankFusion(FeatureFusion):
    """Low-rank multimodal fusion (Liu et al., 2018): sum_r w_r * prod_m [x_m; 1] U_mr + b.

    This is a `TensorFusion` whose weights have rank `rank`. The product over modalities comes
    first. Summing first, as the paper's Equation 6 does, collapses to rank one.

    The modalities take turns to lead the rank * output_dim products. The leader's factor starts as
    a linear map and the others as constants, which multiply to `gain` and which w_r divides out.
    """

    def __init__(
        self, input_dims: Sequence[int], output_dim: int, *, rank: PositiveInt = 4
    ) -> None:
        super().__init__(input_dims, output_dim)
        self.rank = rank
        modalities = len(input_dims)
        constant = UNIMODAL_GAIN ** (1 / max(modalities - 1, 1))
        self.gain = constant ** (modalities - 1)
        leaders = [(k * rank + r) % modalities for r in range(rank) for k in range(output_dim)]
        self.factors = nn.ModuleList(
            Factor(width, [leader == m for leader in leaders], constant)
            for m, width in enumerate(input_dims)
        )
        self.weight = nn.Parameter(torch.empty(rank))
        self.bias = nn.Parameter(torch.empty(output_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # The output gets unit variance, since a new linear layer keeps a third of its input's.
        nn.init.constant_(self.weight, (3 / self.rank) ** 0.5 / self.gain)
        nn.init.zeros_(self.bias)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        product = reduce(torch.mul, (U(x) for U, x in zip(self.factors, inputs, strict=True)))
        return (product.unflatten(1, (self.rank, -1)) * self.weight[:, None]).sum(1) + self.bias


class Factor(nn.Linear):
    """One modality's U_mr for all r, as a linear layer whose bias stands for the appended 1.

    An output starts as a linear map of the input where `leads` is true, and else as `constant`.
    """

    def __init__(self, in_features: int, leads: list[bool], constant: float) -> None:
        self.leads, self.constant = leads, constant
        super().__init__(in_features, len(leads))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        leads = self.weight.new_tensor(self.leads)
        init.copy_(self.weight, self.weight * leads[:, None])
        init.copy_(self.bias, self.constant * (1 - leads))


def _default_max_width(input_dims: Sequence[int], output_dim: int) -> int:
    for width in range(max(input_dims), 1, -1):
        if math.prod(min(d, width) + 1 for d in input_dims) * output_dim <= DEFAULT_WEIGHTS:
            return width
    return 1


def _check_memory(sizes: list[int], output_dim: int, memory_gib: float) -> None:
    weights = math.prod(sizes) * output_dim
    needed_gib = weights * TRAINING_BYTES / 2**30
    if needed_gib > memory_gib:
        shape = " x ".join(map(str, [*sizes, output_dim]))
        raise UniterError(
            f"This TFN has {shape} = {weights:,} weights. Training it takes {needed_gib:,.1f} GiB, "
            f"and there are {memory_gib:,.1f}. Lower `max_width`, or use `lmf`, which factorises "
            "the weights. If the model does fit, raise `memory_gib`."
        )


def _memory_gib() -> float:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if CONTAINER_LIMIT.exists() and (limit := CONTAINER_LIMIT.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    return memory / 2**30
