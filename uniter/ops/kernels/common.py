"""What the kernels share: launching, addressing tiles, and dropout masks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uniter.ops import dropout

LEVELS = tl.constexpr(dropout.LEVELS)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch a kernel on the device of its first tensor argument."""
    first = next(value for value in (*arguments, *options.values()) if isinstance(value, Tensor))
    with torch.cuda.device_of(first):
        # Fused multiply-adds are asked for explicitly, because Triton's default changes in 3.10.
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


def multiprocessors(device: torch.device) -> int:
    """Return the GPU's number of multiprocessors, or 1 so that interpreted programs loop too.

    A kernel that sums a matrix's columns runs a fixed number of programs on each. They stride over
    the tiles and write separate float32 sums, which torch then adds. Unlike atomic additions, this
    gives the same bits on every run.
    """
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def locate(
    rows: tl.tensor, columns: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets [R, C] of rows [R] and columns [C], and which are inside the matrix."""
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return offsets, (rows < height)[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def load_float32(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float32)


def draw_seed(probability: float, device: torch.device) -> Tensor | None:
    """Draw a seed from torch's generator. It stays on the device, so graph replays draw anew."""
    if not 0 <= probability <= 1:
        raise ValueError(f"A dropout probability must be from 0 to 1, not {probability}.")
    return torch.randint(1 << 62, (), device=device) if probability else None


def dropped_levels(probability: float) -> int:
    """Return the kernels' `DROPPED`: how many of a draw's 65,536 levels drop the value."""
    return round(probability * dropout.LEVELS)


@triton.jit
def keep_mask(
    seed: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    DROPPED: tl.constexpr,
) -> tl.tensor:
    """Return the dropout mask [len(rows), COLUMNS], true where a value is kept.

    It is a function of the seed and the position, so that backward can compute it again. Philox
    costs too much to run for every value. It runs once for each row, and gives that row a start and
    a stride through the 32-bit integers. A short hash of each step decides two values, so
    `first_column` must be even.
    """
    start, stride, _, _ = tl.randint4x(seed, rows.to(tl.uint32))
    pairs = (first_column // 2 + tl.arange(0, COLUMNS // 2)).to(tl.uint32)
    bits = start[:, None] + (stride | 1)[:, None] * pairs[None, :]
    # The constants are those of Wellons's `lowbias32`.
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    bits = bits ^ (bits >> 16)
    return tl.interleave(bits & 0xFFFF, bits >> 16) >= DROPPED


@triton.jit
def rescaled(values: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """Scale kept values up by 1 / (1 - probability), unless all are dropped."""
    if DROPPED < LEVELS:
        values *= LEVELS / (LEVELS - DROPPED)
    return values
