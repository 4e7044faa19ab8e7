"""Dropout that is cheap on a CPU, where torch's random numbers cost more than the arithmetic."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 1 << 16


def dropout(values: Tensor, probability: float) -> Tensor:
    """Apply `F.dropout`. On a CPU, the probability is rounded to a multiple of 1/65,536."""
    if probability == 0:
        return values
    dropped_levels = round(probability * LEVELS)
    if values.device.type != "cpu" or dropped_levels == LEVELS:
        return F.dropout(values, probability)
    # The seed comes from torch, so `torch.manual_seed` decides the mask.
    kept = _keep_mask(torch.randint(1 << 62, ()), values.shape, dropped_levels)
    return (values * kept.to(values.dtype)).mul_(LEVELS / (LEVELS - dropped_levels))


@torch.library.custom_op("uniter::keep_mask", mutates_args=())
def _keep_mask(seed: Tensor, shape: list[int], dropped_levels: int) -> Tensor:
    """Draw four entries from each 64-bit number, as uint8: torch converts bool far slower."""
    count = math.prod(shape)
    levels = np.random.SFC64(int(seed)).random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy((levels >= dropped_levels).view(np.uint8).reshape(shape))


@_keep_mask.register_fake
def _(seed: Tensor, shape: list[int], dropped_levels: int) -> Tensor:
    return seed.new_empty(shape, dtype=torch.uint8)
