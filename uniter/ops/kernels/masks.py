"""Dropout masks as a function of a seed and a place, so that backward can make them again.

Philox costs too much to run for every value. It runs once for each row, and gives that row its own
start and stride through the 32-bit integers. A short hash of each step decides two places.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uniter.ops import dropout

LEVELS = tl.constexpr(dropout.LEVELS)


def draw_seed(probability: float, device: torch.device) -> Tensor | None:
    """A seed from torch's generator. It stays on the device, so a graph's replay draws anew."""
    if not 0 <= probability <= 1:
        raise ValueError(f"A dropout probability must be from 0 to 1, not {probability}.")
    return torch.randint(1 << 62, (), device=device) if probability else None


def dropped_levels(probability: float) -> int:
    """The kernels' `DROPPED`: how many of the 65,536 levels of a draw drop its place."""
    return round(probability * dropout.LEVELS)


@triton.jit
def kept(
    seed: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    DROPPED: tl.constexpr,
) -> tl.tensor:
    """[len(rows), COLUMNS], true where a value is kept. `first_column` must be even."""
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
    """Make up for the dropped share, if anything is left."""
    if DROPPED < LEVELS:
        values *= LEVELS / (LEVELS - DROPPED)
    return values
