"""The tensor fusion network (Zadeh et al., 2017)."""

import math
import os
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from uniter.errors import UniterError
from uniter.fusion.base import FeatureFusion

DEFAULT_WEIGHTS = 1 << 22
TRAINING_BYTES = 16  # for each weight: itself, its gradient and Adam's two moments, in float32
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class TensorFusion(FeatureFusion):
    """A linear map of the outer product of all z_m = [x_m; 1].

    Inputs wider than `max_width` are first projected down to it. The default is the largest
    width that keeps `weight` within `DEFAULT_WEIGHTS`.

    Attributes:
        axes: the modalities from narrowest to widest.
        weight: [output_dim, *(width + 1 for each of `axes`)].
        split: the axes from here on form an outer product, which meets `weight` in one GEMM. The
            others are then contracted one by one, so the whole product is built only where
            nothing else is smaller.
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
        max_width = max_width or _widest(input_dims, output_dim, DEFAULT_WEIGHTS)
        self.axes = sorted(range(len(input_dims)), key=lambda m: input_dims[m])
        sizes = [min(input_dims[m], max_width) + 1 for m in self.axes]
        _check_memory(sizes, output_dim, memory_gib or _memory_gib())
        self.features = math.prod(sizes)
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
        bound = self.features**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        z = [F.pad(self.projections[m](inputs[m]), (0, 1), value=1) for m in self.axes]
        product = reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), z[self.split :])
        fused = F.linear(product, self.weight.view(-1, product.shape[1]))
        for vector in reversed(z[: self.split]):
            fused = (fused.unflatten(1, (-1, vector.shape[1])) * vector[:, None]).sum(2)
        return fused + self.bias


def _widest(input_dims: Sequence[int], output_dim: int, weights: int) -> int:
    """The largest `max_width` that needs no more than `weights`, or else 1."""
    for width in range(max(input_dims), 1, -1):
        if math.prod(min(d, width) + 1 for d in input_dims) * output_dim <= weights:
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
