"""Bias and GELU in one pass each way, with the bias's gradient summed on the way back."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uniter.ops.kernels.common import launch, load_float32, locate, multiprocessors

ROWS, COLUMNS = tl.constexpr(4), tl.constexpr(512)
WARPS = 2
BACKWARD_PROGRAMS = 8  # for each multiprocessor, whose registers hold them all at once

ROOT_HALF = tl.constexpr(math.sqrt(0.5))
HALF_LOG2_E = tl.constexpr(0.5 / math.log(2))
PEAK_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))


def bias_gelu(values: Tensor, bias: Tensor) -> Tensor:
    """Return `F.gelu(values + bias)` for [rows, I] and [I], by the erf form in float32."""
    if values.ndim != 2 or bias.shape != values.shape[1:]:
        shapes = f"{list(values.shape)} and {list(bias.shape)}"
        raise ValueError(f"values and bias must be [rows, I] and [I], not {shapes}.")
    return _gelu(values, bias)


@triton.jit
def _normal(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the standard normal's cumulative distribution and density at `x`.

    This is erf by Abramowitz and Stegun's 7.1.26, whose error of 1.5e-7 is near float32's own.
    With `tl.erf`, both kernels take two thirds more instructions.
    """
    bell = tl.exp2(x * x * -HALF_LOG2_E)
    root = tl.rsqrt(1 + tl.abs(x) * (0.3275911 * ROOT_HALF))
    t = root * root  # a division would spend five more instructions on checking its range
    series = 0.254829592 + t * (
        -0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))
    )
    tail = 0.5 * t * series * bell
    return tl.where(x < 0, tail, 1 - tail), bell * PEAK_DENSITY


@triton.jit(do_not_specialize=["height"])
def _forward(
    values: tl.tensor, bias: tl.tensor, output: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets, inside = locate(rows, columns, height, WIDTH)
    shift = load_float32(bias + columns, columns < WIDTH)
    x = load_float32(values + offsets, inside) + shift[None, :]
    cdf, _ = _normal(x)
    tl.store(output + offsets, x * cdf, inside)


@triton.jit(do_not_specialize=["height"])
def _backward(
    d_output: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    d_values: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    shift = load_float32(bias + columns, columns < WIDTH)
    d_bias = tl.zeros([COLUMNS], tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, height, tl.num_programs(0) * ROWS):
        offsets, inside = locate(first_row + tl.arange(0, ROWS), columns, height, WIDTH)
        x = load_float32(values + offsets, inside) + shift[None, :]
        d_y = load_float32(d_output + offsets, inside)
        cdf, density = _normal(x)
        d_x = d_y * (cdf + x * density)
        tl.store(d_values + offsets, d_x, inside)
        d_bias += tl.sum(d_x, 0)
    tl.store(sums + tl.program_id(0) * WIDTH + columns, d_bias, columns < WIDTH)


def _tile_counts(values: Tensor) -> tuple[int, int]:
    return triton.cdiv(values.shape[0], ROWS.value), triton.cdiv(values.shape[1], COLUMNS.value)


@torch.library.custom_op("uniter::bias_gelu", mutates_args=())
def _gelu(values: Tensor, bias: Tensor) -> Tensor:
    inputs, output = (values.contiguous(), bias.contiguous()), values.new_empty(values.shape)
    launch(_forward, _tile_counts(values), *inputs, output, *values.shape, num_warps=WARPS)
    return output


@torch.library.custom_op("uniter::bias_gelu_backward", mutates_args=())
def _gelu_backward(d_output: Tensor, values: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    inputs = d_output.contiguous(), values.contiguous(), bias.contiguous()
    row_tiles, column_tiles = _tile_counts(values)
    programs = BACKWARD_PROGRAMS * multiprocessors(values.device)
    grid = min(row_tiles, max(programs // column_tiles, 1)), column_tiles
    d_values = values.new_empty(values.shape)
    sums = bias.new_empty(grid[0], len(bias), dtype=torch.float32)
    launch(_backward, grid, *inputs, d_values, sums, *values.shape, num_warps=WARPS)
    return d_values, sums.sum(0).to(bias.dtype)


@_gelu_backward.register_fake
def _(d_output: Tensor, values: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape), bias.new_empty(bias.shape)


def _gradients(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
    return _gelu_backward(d_output, *ctx.saved_tensors)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_gelu.register_fake(lambda values, bias: values.new_empty(values.shape))
_gelu.register_autograd(_gradients, setup_context=_setup_context)
