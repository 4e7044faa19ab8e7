"""Flash attention (Dao et al., 2022) with one program for each segment and head.

Most segments fit in one tile, and library kernels spend such a segment's time on setting up.
Longer ones loop over tiles. Scores are in base 2, as the GPU's exponential is.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uniter.batch import Segments
from uniter.ops.kernels import HEAD_SIZE
from uniter.ops.kernels.common import draw_seed, dropped_levels, keep_mask, launch, rescaled

SIZE = tl.constexpr(HEAD_SIZE)
TILE = tl.constexpr(64)  # the smallest that Hopper's matrix instructions take
SCALE = tl.constexpr(HEAD_SIZE**-0.5)
SCALE_BASE_2 = tl.constexpr(HEAD_SIZE**-0.5 / math.log(2))
# With one tile to a segment, there is no next tile to prefetch.
LAUNCH = {"num_warps": 4, "num_stages": 1}


class ShortAttention:
    """An `Attention` for heads of 64 in bf16 or fp16. The segments must cover every row."""

    def __init__(self, segments: Segments) -> None:
        self.offsets = segments.offsets

    def __call__(self, qkv: Tensor, probability: float) -> Tensor:
        if qkv.ndim != 4 or (qkv.shape[1], qkv.shape[3]) != (3, HEAD_SIZE):
            raise ValueError(f"qkv must be [tokens, 3, heads, {HEAD_SIZE}], not {list(qkv.shape)}.")
        return _attend(qkv, self.offsets, draw_seed(probability, qkv.device), probability)[0]


@triton.jit
def _segment(offsets: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's first row, length and head. The long runs of padding go first."""
    task = tl.num_programs(0) - 1 - tl.program_id(0)
    start = tl.load(offsets + task // HEADS)
    return start.to(tl.int64), tl.load(offsets + task // HEADS + 1) - start, task % HEADS


@triton.jit
def _load(head: tl.tensor, rows: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    places = rows[:, None] * STRIDE + tl.arange(0, SIZE)[None, :]
    return tl.load(head + places, rows[:, None] < length, 0.0)


@triton.jit
def _store(
    head: tl.tensor, rows: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr, values: tl.tensor
) -> None:
    places = rows[:, None] * STRIDE + tl.arange(0, SIZE)[None, :]
    tl.store(head + places, values, rows[:, None] < length)


@triton.jit
def _scores(query: tl.tensor, key: tl.tensor, real_keys: tl.tensor) -> tl.tensor:
    scores = tl.dot(query, tl.trans(key)) * SCALE_BASE_2
    return tl.where(real_keys[None, :], scores, -float("inf"))


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    qkv: tl.tensor,
    offsets: tl.tensor,
    seed: tl.tensor,
    context: tl.tensor,
    log_sums: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    DROPPED: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * SIZE
    if DROPPED > 0:
        seed = tl.load(seed)
    start, length, head = _segment(offsets, HEADS)
    qkv += start * 3 * WIDTH + head * SIZE
    context += start * WIDTH + head * SIZE
    first_row = head * tokens + start  # among the rows of all heads
    for first_query in range(0, length, TILE):
        queries = first_query + tl.arange(0, TILE)
        query = _load(qkv, queries, length, 3 * WIDTH)
        row_max = tl.full([TILE], -float("inf"), tl.float32)
        total = tl.zeros([TILE], tl.float32)
        mixed = tl.zeros([TILE, SIZE], tl.float32)
        for first_key in range(0, length, TILE):
            keys = first_key + tl.arange(0, TILE)
            key = _load(qkv + WIDTH, keys, length, 3 * WIDTH)
            value = _load(qkv + 2 * WIDTH, keys, length, 3 * WIDTH)
            scores = _scores(query, key, keys < length)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, total = new_max, total * decay + tl.sum(weights, 1)
            if DROPPED > 0:
                weights = tl.where(
                    keep_mask(seed, first_row + queries, first_key, TILE, DROPPED), weights, 0.0
                )
            mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None])
        _store(context, queries, length, WIDTH, mixed * rescaled(1 / total, DROPPED)[:, None])
        tl.store(log_sums + first_row + queries, row_max + tl.log2(total), queries < length)


@triton.jit(do_not_specialize=["tokens"])
def _backward_of_one_tile(
    d_context: tl.tensor,
    qkv: tl.tensor,
    offsets: tl.tensor,
    seed: tl.tensor,
    log_sums: tl.tensor,
    d_qkv: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    DROPPED: tl.constexpr,
) -> None:
    """Handle segments of one tile, with half the registers of `_backward`: no sums carry over."""
    WIDTH: tl.constexpr = HEADS * SIZE
    start, length, head = _segment(offsets, HEADS)
    if (length == 0) | (length > TILE):
        return
    qkv += start * 3 * WIDTH + head * SIZE
    d_qkv += start * 3 * WIDTH + head * SIZE
    rows, first_row = tl.arange(0, TILE), head * tokens + start
    query, key = _load(qkv, rows, length, 3 * WIDTH), _load(qkv + WIDTH, rows, length, 3 * WIDTH)
    value = _load(qkv + 2 * WIDTH, rows, length, 3 * WIDTH)
    d_mixed = _load(d_context + start * WIDTH + head * SIZE, rows, length, WIDTH)
    log_sum = tl.load(log_sums + first_row + rows, rows < length, 0.0)

    weights = tl.exp2(_scores(query, key, rows < length) - log_sum[:, None])
    used = weights
    if DROPPED > 0:
        mask = keep_mask(tl.load(seed), first_row + rows, 0, TILE, DROPPED)
        used = tl.where(mask, rescaled(weights, DROPPED), 0.0)
    products = used * tl.dot(d_mixed, tl.trans(value))
    used = used.to(key.dtype)
    d_scores = ((products - weights * tl.sum(products, 1)[:, None]) * SCALE).to(key.dtype)
    _store(d_qkv + 2 * WIDTH, rows, length, 3 * WIDTH, tl.dot(tl.trans(used), d_mixed))
    _store(d_qkv + WIDTH, rows, length, 3 * WIDTH, tl.dot(tl.trans(d_scores), query))
    _store(d_qkv, rows, length, 3 * WIDTH, tl.dot(d_scores, key))


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    d_context: tl.tensor,
    qkv: tl.tensor,
    offsets: tl.tensor,
    seed: tl.tensor,
    context: tl.tensor,
    log_sums: tl.tensor,
    d_qkv: tl.tensor,
    d_query_sums: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    DROPPED: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * SIZE
    if DROPPED > 0:
        seed = tl.load(seed)
    start, length, head = _segment(offsets, HEADS)
    if length <= TILE:
        return
    qkv += start * 3 * WIDTH + head * SIZE
    d_qkv += start * 3 * WIDTH + head * SIZE
    context += start * WIDTH + head * SIZE
    d_context += start * WIDTH + head * SIZE
    first_row = head * tokens + start
    d_query_sums += first_row * SIZE
    for first_key in range(0, length, TILE):
        keys = first_key + tl.arange(0, TILE)
        key = _load(qkv + WIDTH, keys, length, 3 * WIDTH)
        value = _load(qkv + 2 * WIDTH, keys, length, 3 * WIDTH)
        d_key, d_value = tl.zeros([TILE, SIZE], tl.float32), tl.zeros([TILE, SIZE], tl.float32)
        for first_query in range(0, length, TILE):
            # Rows past the end load a zero gradient, and so add nothing.
            queries = first_query + tl.arange(0, TILE)
            query = _load(qkv, queries, length, 3 * WIDTH)
            d_mixed = _load(d_context, queries, length, WIDTH)
            mixed = _load(context, queries, length, WIDTH)
            log_sum = tl.load(log_sums + first_row + queries, queries < length, 0.0)
            d_mean = tl.sum(d_mixed.to(tl.float32) * mixed.to(tl.float32), 1)

            weights = tl.exp2(_scores(query, key, keys < length) - log_sum[:, None])
            used, d_weights = weights, tl.dot(d_mixed, tl.trans(value))
            if DROPPED > 0:
                mask = keep_mask(seed, first_row + queries, first_key, TILE, DROPPED)
                used = tl.where(mask, weights, 0.0)
                d_weights = tl.where(mask, rescaled(d_weights, DROPPED), 0.0)
            d_scores = (weights * (d_weights - d_mean[:, None]) * SCALE).to(key.dtype)
            d_value = tl.dot(tl.trans(used.to(key.dtype)), d_mixed, d_value)
            d_key = tl.dot(tl.trans(d_scores), query, d_key)

            # The query's gradient is summed over tiles of keys in float32.
            d_query = tl.dot(d_scores, key)
            if first_key > 0:
                d_query += _load(d_query_sums, queries, length, SIZE)
            if first_key + TILE < length:
                _store(d_query_sums, queries, length, SIZE, d_query)
            else:
                _store(d_qkv, queries, length, 3 * WIDTH, d_query)
        _store(d_qkv + WIDTH, keys, length, 3 * WIDTH, d_key)
        _store(d_qkv + 2 * WIDTH, keys, length, 3 * WIDTH, rescaled(d_value, DROPPED))
        tl.debug_barrier()  # a sum may be read by another thread than the one that wrote it


def _launch(kernel: Any, qkv: Tensor, offsets: Tensor, probability: float, **tensors: Any) -> None:
    tokens, _, heads, _ = qkv.shape
    sizes = {"tokens": tokens, "HEADS": heads, "DROPPED": dropped_levels(probability)}
    grid = ((len(offsets) - 1) * heads,)
    launch(kernel, grid, qkv=qkv.contiguous(), offsets=offsets, **sizes, **tensors, **LAUNCH)


def _empty_outputs(qkv: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    tokens, _, heads, size = qkv.shape
    return qkv.new_empty(tokens, heads, size), qkv.new_empty(heads, tokens, dtype=torch.float32)


@torch.library.custom_op("uniter::short_attention", mutates_args=())
def _attend(
    qkv: Tensor, offsets: Tensor, seed: Tensor | None, probability: float
) -> tuple[Tensor, Tensor]:
    """Return the context, and the logarithm [heads, tokens] of each softmax's denominator."""
    context, log_sums = _empty_outputs(qkv)
    _launch(_forward, qkv, offsets, probability, seed=seed, context=context, log_sums=log_sums)
    return context, log_sums


@torch.library.custom_op("uniter::short_attention_backward", mutates_args=())
def _attend_backward(
    d_context: Tensor,
    qkv: Tensor,
    offsets: Tensor,
    seed: Tensor | None,
    context: Tensor,
    log_sums: Tensor,
    probability: float,
) -> Tensor:
    d_qkv = qkv.new_empty(qkv.shape)
    shared = {
        "d_context": d_context.contiguous(),
        "seed": seed,
        "log_sums": log_sums,
        "d_qkv": d_qkv,
    }
    sums = log_sums.new_empty(*log_sums.shape, HEAD_SIZE)
    _launch(_backward, qkv, offsets, probability, context=context, d_query_sums=sums, **shared)
    _launch(_backward_of_one_tile, qkv, offsets, probability, **shared)
    return d_qkv


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.probability = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_context: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return _attend_backward(d_context, *ctx.saved_tensors, ctx.probability), None, None, None


_attend.register_fake(_empty_outputs)
_attend_backward.register_fake(lambda d_context, qkv, *_: qkv.new_empty(qkv.shape))
_attend.register_autograd(_gradients, setup_context=_setup_context)
