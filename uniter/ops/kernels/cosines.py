"""The cosine between each word and each region of a sequence, read straight from the packed rows.

The library's way makes padded float32 copies of both sides, and scatters their gradients back.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uniter.batch import Layout
from uniter.ops.kernels import tile_size
from uniter.ops.kernels.tiles import launch

CHUNK = tl.constexpr(32)  # of a row's width, at a time
EPS = tl.constexpr(1e-5)
TINY = tl.constexpr(1e-30)


def cosines(states: Tensor, layout: Layout) -> Tensor:
    """[tokens, H] -> [sequences, longest_text, longest_regions] in float32, zero at padding."""
    spans = layout.starts, layout.text_lengths, layout.region_counts
    return _cosines(states, *spans, layout.capacity.longest_text, layout.capacity.longest_regions)


@triton.jit
def _rows(
    first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets [SIDE, CHUNK] of a span's first chunk, and the mask [SIDE, 1] of its rows."""
    rows = tl.arange(0, SIDE)[:, None]
    return (first + rows) * WIDTH + tl.arange(0, CHUNK)[None, :], rows < count


@triton.jit
def _cells(
    height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's matrix of cosines, and the mask of those inside it."""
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
    """The cosines [ROWS, COLUMNS], and the inverse lengths of the words and of the regions."""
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
def _both_ways(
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
        scale = tl.max(tl.abs(d_products)) + TINY  # or they would be too small for fp16
        d_products = (d_products / scale).to(states.dtype.element_ty)
        for column in range(0, WIDTH, CHUNK):
            word = tl.load(states + words + column, is_word, 0.0)
            region = tl.load(states + regions + column, is_region, 0.0)
            d_word = tl.dot(d_products, region) * scale - along_word[:, None] * word
            d_region = tl.dot(tl.trans(d_products), word) * scale - along_region[:, None] * region
            tl.store(d_states + words + column, d_word, is_word)
            tl.store(d_states + regions + column, d_region, is_region)


def _launch(states: Tensor, spans: list[Tensor], matrices: Tensor, d_states: Tensor | None) -> None:
    count, height, width = matrices.shape
    tensors = states.contiguous(), *spans, matrices.contiguous(), d_states
    sizes = height, width, states.shape[1], tile_size(height), tile_size(width)
    launch(_both_ways, (count,), *tensors, *sizes, num_warps=8, num_stages=2)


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
    _launch(states, [starts, text_lengths, region_counts], matrices, None)
    return matrices


@torch.library.custom_op("uniter::cosines_backward", mutates_args=())
def _cosines_backward(d_cosines: Tensor, states: Tensor, spans: list[Tensor]) -> Tensor:
    d_states = states.new_zeros(states.shape)
    _launch(states, spans, d_cosines, d_states)
    return d_states


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _gradients(ctx: Any, d_cosines: Tensor) -> tuple[Tensor | None, ...]:
    states, *spans = ctx.saved_tensors
    return _cosines_backward(d_cosines, states, spans), *[None] * 5


_cosines.register_fake(_empty_cosines)
_cosines_backward.register_fake(lambda d_cosines, states, spans: states.new_empty(states.shape))
_cosines.register_autograd(_gradients, setup_context=_save)
