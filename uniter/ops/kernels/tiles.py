"""Launching a kernel, and tiles of a row-major matrix for the kernels that also sum its columns.

Each of a fixed number of programs takes every so-manyth tile and writes its own float32 sums, which
torch then adds. Unlike atomic additions, this gives the same bits on every run.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch on the device of the first tensor."""
    first = next(given for given in (*arguments, *options.values()) if isinstance(given, Tensor))
    with torch.cuda.device_of(first):
        # Fused multiply-adds are named, because Triton's default changes in 3.10.
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


def multiprocessors(device: torch.device) -> int:
    """Off a GPU, in Triton's interpreter, this is so few that programs still loop."""
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def locate(
    rows: tl.tensor, columns: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[R] and [C] -> the offsets [R, C] of these places, and which lie inside the matrix."""
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return offsets, (rows < height)[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def load_float32(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float32)
