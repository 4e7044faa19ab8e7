"""Bias, dropout, residual and LayerNorm, in one pass over the data each way.

Backward keeps the normalised rows and one float for each row. Recovering those rows from the
output would keep less, but fails wherever the norm's weight is near zero.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uniter.ops.kernels import MAX_NORM_WIDTH, norm_fits, tile_size
from uniter.ops.kernels.common import (
    draw_seed,
    dropped_levels,
    keep_mask,
    launch,
    load_float32,
    locate,
    multiprocessors,
    rescaled,
)

# With a whole row in one warp, its sums need no barrier and Philox runs once for 32 values. The
# compiler can then also leave out the quarter of the tile that a width of 768 does not fill.
CELLS_PER_WARP = 1024
BACKWARD_PROGRAMS = 8  # for each multiprocessor, whose registers hold them all at once


def dropout_add_norm(
    update: Tensor,
    bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    norm_bias: Tensor,
    eps: float,
    probability: float,
) -> Tensor:
    """Return `LayerNorm(dropout(update + bias) + residual)`, computed in float32.

    Args:
        update, residual: [rows, H], of one dtype, which is the result's.
        bias, weight, norm_bias: [H].
    """
    if update.ndim != 2 or not norm_fits(update.shape[1]):
        raise ValueError(
            f"update must be [rows, up to {MAX_NORM_WIDTH}], not {list(update.shape)}."
        )
    if (residual.shape, residual.dtype) != (update.shape, update.dtype):
        raise ValueError("residual must have the shape and dtype of update.")
    if not bias.shape == weight.shape == norm_bias.shape == update.shape[1:]:
        raise ValueError(f"bias, weight and norm_bias must each be [{update.shape[1]}].")
    seed, save = draw_seed(probability, update.device), torch.is_grad_enabled()
    return _norm(update, bias, residual, weight, norm_bias, seed, eps, probability, save)[0]


@triton.jit(do_not_specialize=["height"])
def _forward(
    update: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    norm_bias: tl.tensor,
    seed: tl.tensor,
    output: tl.tensor,
    normalised: tl.tensor,
    inverse_deviations: tl.tensor,
    height: tl.tensor,
    EPS: tl.constexpr,
    SAVE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DROPPED: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    offsets, inside = locate(rows, columns, height, WIDTH)
    real = columns < WIDTH
    x = load_float32(update + offsets, inside) + load_float32(bias + columns, real)[None, :]
    if DROPPED > 0:
        mask = keep_mask(tl.load(seed), rows, 0, COLUMNS, DROPPED)
        x = tl.where(mask, rescaled(x, DROPPED), 0.0)
    x += load_float32(residual + offsets, inside)
    x = tl.where(real[None, :], x - tl.sum(x, 1)[:, None] * (1 / WIDTH), 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(x * x, 1) * (1 / WIDTH) + EPS)
    x *= inverse_deviation[:, None]
    gain, shift = load_float32(weight + columns, real), load_float32(norm_bias + columns, real)
    tl.store(output + offsets, x * gain[None, :] + shift[None, :], inside)
    if SAVE:
        tl.store(normalised + offsets, x, inside)
        tl.store(inverse_deviations + rows, inverse_deviation, rows < height)


@triton.jit(do_not_specialize=["height"])
def _backward(
    d_output: tl.tensor,
    weight: tl.tensor,
    normalised: tl.tensor,
    inverse_deviations: tl.tensor,
    seed: tl.tensor,
    d_update: tl.tensor,
    d_residual: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DROPPED: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    real = columns < WIDTH
    gain = load_float32(weight + columns, real)
    d_bias = tl.zeros([COLUMNS], tl.float32)
    d_weight = tl.zeros([COLUMNS], tl.float32)
    d_norm_bias = tl.zeros([COLUMNS], tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, height, tl.num_programs(0) * ROWS):
        rows = first_row + tl.arange(0, ROWS)
        offsets, inside = locate(rows, columns, height, WIDTH)
        d_y, x = (
            load_float32(d_output + offsets, inside),
            load_float32(normalised + offsets, inside),
        )
        inverse_deviation = load_float32(inverse_deviations + rows, rows < height)
        d_weight += tl.sum(d_y * x, 0)
        d_norm_bias += tl.sum(d_y, 0)
        d_x = d_y * gain[None, :]
        mean, along_x = tl.sum(d_x, 1) * (1 / WIDTH), tl.sum(d_x * x, 1) * (1 / WIDTH)
        d_x = (d_x - mean[:, None] - x * along_x[:, None]) * inverse_deviation[:, None]
        tl.store(d_residual + offsets, d_x, inside)
        if DROPPED > 0:
            mask = keep_mask(tl.load(seed), rows, 0, COLUMNS, DROPPED)
            d_x = tl.where(mask, rescaled(d_x, DROPPED), 0.0)
        tl.store(d_update + offsets, d_x, inside)
        d_bias += tl.sum(d_x, 0)
    sums += tl.program_id(0) * 3 * WIDTH + columns
    tl.store(sums, d_bias, real)
    tl.store(sums + WIDTH, d_weight, real)
    tl.store(sums + 2 * WIDTH, d_norm_bias, real)


def _tiling(matrix: Tensor, probability: float) -> tuple[int, dict[str, int]]:
    """Return the number of tiles, and the constants that both kernels take."""
    height, width = matrix.shape
    columns = tile_size(width)
    rows, warps = max(CELLS_PER_WARP // columns, 1), max(columns // CELLS_PER_WARP, 1)
    constants = {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}
    return triton.cdiv(height, rows), constants | {"DROPPED": dropped_levels(probability)}


def _empty_outputs(update: Tensor, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    height, width = update.shape
    saved = height if save else 0
    deviations = update.new_empty(saved, dtype=torch.float32)
    return update.new_empty(height, width), update.new_empty(saved, width), deviations


@torch.library.custom_op("uniter::dropout_add_norm", mutates_args=())
def _norm(
    update: Tensor,
    bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    norm_bias: Tensor,
    seed: Tensor | None,
    eps: float,
    probability: float,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output and what backward needs, which is empty unless `save`."""
    inputs = (tensor.contiguous() for tensor in (update, bias, residual, weight, norm_bias))
    outputs = _empty_outputs(update, save)
    tiles, constants = _tiling(update, probability)
    launch(_forward, (tiles,), *inputs, seed, *outputs, len(update), eps, save, **constants)
    return outputs


@torch.library.custom_op("uniter::dropout_add_norm_backward", mutates_args=())
def _norm_backward(
    d_output: Tensor,
    weight: Tensor,
    normalised: Tensor,
    inverse_deviations: Tensor,
    seed: Tensor | None,
    probability: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the update, the residual and, as float32 [3, H], the parameters."""
    inputs = d_output.contiguous(), weight.contiguous(), normalised, inverse_deviations, seed
    d_update, d_residual = torch.empty_like(normalised), torch.empty_like(normalised)
    tiles, constants = _tiling(normalised, probability)
    programs = min(tiles, BACKWARD_PROGRAMS * multiprocessors(d_output.device))
    sums = inverse_deviations.new_empty(programs, 3, len(weight))
    launch(_backward, (programs,), *inputs, d_update, d_residual, sums, len(d_output), **constants)
    return d_update, d_residual, sums.sum(0)


@_norm_backward.register_fake
def _(d_output: Tensor, weight: Tensor, normalised: Tensor, *_: Any) -> tuple[Tensor, ...]:
    sums = weight.new_empty(3, weight.shape[0], dtype=torch.float32)
    return torch.empty_like(normalised), torch.empty_like(normalised), sums


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    _, _, _, weight, _, seed, _, ctx.probability, _ = inputs
    ctx.save_for_backward(weight, *output[1:], seed)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_output: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    d_update, d_residual, sums = _norm_backward(d_output, *ctx.saved_tensors, ctx.probability)
    d_bias, d_weight, d_norm_bias = sums.unbind()  # autograd casts each to its parameter's dtype
    return d_update, d_bias, d_residual, d_weight, d_norm_bias, None, None, None, None


_norm.register_fake(lambda update, *rest: _empty_outputs(update, save=rest[-1]))
_norm.register_autograd(_gradients, setup_context=_setup_context)
