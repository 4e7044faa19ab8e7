"""Copying many images' arrays into one tensor, which is most of a loader's work."""

from math import prod

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor


def join_rows(parts: list[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """`parts` end to end, then zeros."""
    joined = _allocate(shape, dtype)
    array, filled = joined.numpy(), sum(map(len, parts))
    if parts:
        np.concatenate(parts, out=array[:filled])
    array[filled:] = 0
    return joined


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """From a pool: `malloc` maps so large a block afresh, and page faults cost more than copies."""
    if torch.cuda.is_initialized():
        # Page-locked from the start, so that the way to a GPU takes no second copy.
        return torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
    buffer = pa.allocate_buffer(prod(shape) * dtype.itemsize)
    return torch.from_numpy(np.ndarray(shape, dtype, buffer))
