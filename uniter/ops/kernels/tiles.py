"""Tiles of a row-major matrix, for the kernels that also sum its columns.

Each of a fixed number of programs takes every so-manyth tile and writes its own float32 sums, which
torch then adds. Unlike atomic additions, this gives the same bits on every run.
"""

import triton
import triton.language as tl

MULTIPROCESSORS = 132  # of an H100 or H200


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
