"""IPOT with one program for each problem, which stays in registers for all its iterations."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from uniter.ops import ipot as plain
from uniter.ops.kernels import ipot_fits, tile_size
from uniter.ops.kernels.tiles import launch

BETA, ITERATIONS = tl.constexpr(plain.BETA), tl.constexpr(plain.ITERATIONS)
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
CELLS_PER_WARP = 1024


def ipot(cost: Tensor, row_mask: Tensor, column_mask: Tensor) -> Tensor:
    """`uniter.ops.ipot.ipot`, for float32 costs that `ipot_fits` and masks that are prefixes."""
    count, height, width = cost.shape
    if cost.dtype != torch.float32 or not ipot_fits(height, width):
        raise ValueError(
            f"The IPOT kernel cannot take {height} x {width} costs in {cost.dtype}. "
            "Use uniter.ops.ipot.ipot."
        )
    if (row_mask.shape, column_mask.shape) != ((count, height), (count, width)):
        raise ValueError(f"The masks must be [{count}, {height}] and [{count}, {width}].")
    return _ipot(cost.detach(), row_mask, column_mask)


@triton.jit
def _count(mask: tl.tensor, size: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, SIDE)
    return tl.sum(tl.load(mask + places, places < size, 0).to(tl.int32))


@triton.jit
def _solve(
    costs: tl.tensor,
    plans: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    real = (rows < m) & (columns < n)
    kernel = tl.where(real, tl.exp(tl.load(costs + rows * STRIDE + columns) * (-1 / BETA)), 0.0)
    row_mass = tl.where(rows < m, 1 / tl.maximum(m, 1), 0.0)
    column_mass = tl.where(columns < n, 1 / tl.maximum(n, 1), 0.0)
    plan, sigma = tl.full([ROWS, COLUMNS], 1.0, tl.float32), row_mass
    for _ in range(ITERATIONS):
        plan *= kernel
        plan *= column_mass / (tl.sum(sigma * plan, 0, keep_dims=True) + TINY)
        sigma = row_mass / (tl.sum(plan, 1, keep_dims=True) + TINY)
        plan *= sigma
    tl.store(plans + rows * width + columns, plan, real)


@triton.jit(do_not_specialize=["height", "width"])
def _transport(
    costs: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    plans: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    problem = tl.program_id(0).to(tl.int64)
    m = _count(row_mask + problem * height, height, ROWS)
    n = _count(column_mask + problem * width, width, COLUMNS)
    costs += problem * ROWS * COLUMNS
    plans += problem * height * width
    # The tile is sized for the longest text and the most regions. Most problems fit a quarter.
    if (m <= ROWS // 2) & (n <= COLUMNS // 2):
        _solve(costs, plans, m, n, width, COLUMNS, ROWS // 2, COLUMNS // 2)
    else:
        _solve(costs, plans, m, n, width, COLUMNS, ROWS, COLUMNS)


@torch.library.custom_op("uniter::ipot", mutates_args=())
def _ipot(cost: Tensor, row_mask: Tensor, column_mask: Tensor) -> Tensor:
    count, height, width = cost.shape
    rows, columns = tile_size(height), tile_size(width)
    # Triton spreads a tile over threads as it was loaded. Aligned rows give each thread four
    # neighbours, which saves most of the exchanges between threads in every iteration.
    aligned = F.pad(cost, (0, columns - width, 0, rows - height)).contiguous()
    masks, plans = (row_mask.contiguous(), column_mask.contiguous()), cost.new_zeros(cost.shape)
    warps = min(max(rows * columns // CELLS_PER_WARP, 1), 8)
    launch(
        _transport, (count,), aligned, *masks, plans, height, width, rows, columns, num_warps=warps
    )
    return plans


_ipot.register_fake(lambda cost, *_: cost.new_empty(cost.shape))
