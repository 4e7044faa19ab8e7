"""Dropout that is cheap on a CPU, where torch's random numbers cost more than the arithmetic."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 1 << 16


def dropout(values: Tensor, probability: float) -> Tensor:
    """`F.dropout`. On a CPU, the probability is rounded to a multiple of 1/65,536."""
    if probability == 0:
        return values
    dropped_levels = round(probability * LEVELS)
    if values.device.type != "cpu" or dropped_levels == LEVELS:
        return F.dropout(values, probability)
    # The seed comes from torch, so `torch.manual_seed` decides the mask.
    noise = _noise(torch.randint(1 << 62, ()), values.shape)
    kept = noise >= dropped_levels - LEVELS // 2
    return values * kept * (LEVELS / (LEVELS - dropped_levels))


@torch.library.custom_op("uniter::noise", mutates_args=())
def _noise(seed: Tensor, shape: list[int]) -> Tensor:
    """Uniform int16 values, four from each 64-bit draw."""
    count = math.prod(shape)
    words = np.random.SFC64(int(seed)).random_raw(-(-count // 4))
    return torch.from_numpy(words.view(np.int16)[:count].reshape(shape))


@_noise.register_fake
def _(seed: Tensor, shape: list[int]) -> Tensor:
    return seed.new_empty(shape, dtype=torch.int16)
