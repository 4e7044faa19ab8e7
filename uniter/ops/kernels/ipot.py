"""Word-region alignment: the cosines between words and regions, and IPOT on their costs.

Each runs one program for each sequence. An IPOT problem stays in registers for all its iterations.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from uniter.batch import Layout
from uniter.ops import ipot as plain
from uniter.ops.kernels import ipot_fits, tile_size
from uniter.ops.kernels.common import launch

CHUNK = tl.constexpr(32)  # of a row's width, at a time
EPS = tl.constexpr(1e-5)
MIN_SCALE = tl.constexpr(1e-30)

BETA, ITERATIONS = tl.constexpr(plain.BETA), tl.constexpr(plain.ITERATIONS)
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
CELLS_PER_WARP = 1024


def cosines(states: Tensor, layout: Layout) -> Tensor:
    """Map [tokens, H] to float32 [sequences, longest_text, longest_regions], zero at padding.

    This reads the packed rows directly. Plain torch would make padded float32 copies of the words
    and the regions, and scatter their gradients back.
    """
    spans = layout.starts, layout.text_lengths, layout.region_counts
    return _cosines(states, *spans, layout.capacity.longest_text, layout.capacity.longest_regions)


@triton.jit
def _rows(
    first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets [SIDE, CHUNK] of a span's first chunk, and its row mask [SIDE, 1]."""
    rows = tl.arange(0, SIDE)[:, None]
    return (first + rows) * WIDTH + tl.arange(0, CHUNK)[None, :], rows < count


@triton.jit
def _cells(
    height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of this program's matrix of cosines, and the mask of those inside it."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets = (tl.program_id(0).to(tl.int64) * height + rows) * width + columns
    return offsets, (rows < height) & (columns < width)


@triton.jit
def _products(
    states: tl.tensor,
    words: tl.tensor,
    is_word: tl.tensor,
    regions: tl.tensor,
    is_region: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the cosines [ROWS, COLUMNS], and the inverse norms of the words and the regions."""
    products = tl.zeros([words.shape[0], regions.shape[0]], tl.float32)
    word_squares = tl.zeros(words.shape, tl.float32)
    region_squares = tl.zeros(regions.shape, tl.float32)
    for column in range(0, WIDTH, CHUNK):
        word = tl.load(states + words + column, is_word, 0.0)
        region = tl.load(states + regions + column, is_region, 0.0)
        products = tl.dot(word, tl.trans(region), products)
        word_squares += word.to(tl.float32) * word.to(tl.float32)
        region_squares += region.to(tl.float32) * region.to(tl.float32)
    per_word = 1 / tl.maximum(tl.sqrt(tl.sum(word_squares, 1)), EPS)
    per_region = 1 / tl.maximum(tl.sqrt(tl.sum(region_squares, 1)), EPS)
    return products * per_word[:, None] * per_region[None, :], per_word, per_region


@triton.jit(do_not_specialize=["height", "width"])
def _cosines_or_gradient(
    states: tl.tensor,
    starts: tl.tensor,
    text_lengths: tl.tensor,
    region_counts: tl.tensor,
    matrices: tl.tensor,
    d_states: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without `d_states`, write the cosines to `matrices`. With it, read their gradient there."""
    start, length = tl.load(starts + tl.program_id(0)), tl.load(text_lengths + tl.program_id(0))
    count = tl.load(region_counts + tl.program_id(0))
    words, is_word = _rows(start, length, WIDTH, ROWS)
    regions, is_region = _rows(start + length, count, WIDTH, COLUMNS)
    cosine, per_word, per_region = _products(states, words, is_word, regions, is_region, WIDTH)
    cells, inside = _cells(height, width, ROWS, COLUMNS)
    if d_states is None:
        tl.store(matrices + cells, cosine, inside)
    else:
        d_cosine = tl.load(matrices + cells, is_word & tl.trans(is_region), 0.0)
        along_word = tl.sum(d_cosine * cosine, 1) * per_word * per_word
        along_region = tl.sum(d_cosine * cosine, 0) * per_region * per_region
        d_products = d_cosine * per_word[:, None] * per_region[None, :]
        scale = tl.max(tl.abs(d_products)) + MIN_SCALE  # or they would be too small for fp16
        d_products = (d_products / scale).to(states.dtype.element_ty)
        for column in range(0, WIDTH, CHUNK):
            word = tl.load(states + words + column, is_word, 0.0)
            region = tl.load(states + regions + column, is_region, 0.0)
            d_word = tl.dot(d_products, region) * scale - along_word[:, None] * word
            d_region = tl.dot(tl.trans(d_products), word) * scale - along_region[:, None] * region
            tl.store(d_states + words + column, d_word, is_word)
            tl.store(d_states + regions + column, d_region, is_region)


def _launch_cosines(
    states: Tensor, spans: list[Tensor], matrices: Tensor, d_states: Tensor | None
) -> None:
    count, height, width = matrices.shape
    tensors = states.contiguous(), *spans, matrices.contiguous(), d_states
    sizes = height, width, states.shape[1], tile_size(height), tile_size(width)
    launch(_cosines_or_gradient, (count,), *tensors, *sizes, num_warps=8, num_stages=2)


def _empty_cosines(states: Tensor, starts: Tensor, *others: Any) -> Tensor:
    return states.new_empty(starts.shape[0], *others[-2:], dtype=torch.float32)


@torch.library.custom_op("uniter::cosines", mutates_args=())
def _cosines(
    states: Tensor,
    starts: Tensor,
    text_lengths: Tensor,
    region_counts: Tensor,
    height: int,
    width: int,
) -> Tensor:
    matrices = _empty_cosines(states, starts, height, width)
    _launch_cosines(states, [starts, text_lengths, region_counts], matrices, None)
    return matrices


@torch.library.custom_op("uniter::cosines_backward", mutates_args=())
def _cosines_backward(d_cosines: Tensor, states: Tensor, spans: list[Tensor]) -> Tensor:
    d_states = states.new_zeros(states.shape)
    _launch_cosines(states, spans, d_cosines, d_states)
    return d_states


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _gradients(ctx: Any, d_cosines: Tensor) -> tuple[Tensor | None, ...]:
    states, *spans = ctx.saved_tensors
    return _cosines_backward(d_cosines, states, spans), *[None] * 5


_cosines.register_fake(_empty_cosines)
_cosines_backward.register_fake(lambda d_cosines, states, spans: states.new_empty(states.shape))
_cosines.register_autograd(_gradients, setup_context=_setup_context)


def ipot(cost: Tensor, row_mask: Tensor, column_mask: Tensor) -> Tensor:
    """Solve as `uniter.ops.ipot.ipot` does, for float32 costs and masks that are prefixes."""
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
    sizes = height, width, rows, columns
    launch(_transport, (count,), aligned, *masks, plans, *sizes, num_warps=warps)
    return plans


_ipot.register_fake(lambda cost, *_: cost.new_empty(cost.shape))
