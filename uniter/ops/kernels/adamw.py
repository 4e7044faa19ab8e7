"""AdamW over a flat buffer, with unscaling, clipping and the half-precision copy in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uniter.ops.kernels.common import launch

TILE = tl.constexpr(512)  # four values to a thread: one 128-bit load from each buffer


def adamw_step(
    master: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    copy: Tensor | None,
    *,
    step: Tensor,
    learning_rate: Tensor,
    grad_scale: Tensor,
    overflow: Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """Take one step of `torch.optim.AdamW` on `gradient / grad_scale`, in place.

    Args:
        master, exp_avg, exp_avg_sq: [size], float32.
        gradient: [size]. It is left as it is.
        copy: [size], takes the new weights in its own dtype.
        step: the number of steps taken so far, which this advances. Like the next three, it is a
            scalar on the device.
        overflow: if not zero, nothing changes.
    """
    for buffer in master, gradient, exp_avg, exp_avg_sq, copy:
        if buffer is not None and not (buffer.shape == (len(master),) and buffer.is_contiguous()):
            raise ValueError("AdamW's buffers must be flat, contiguous and of one size.")
    scalars = step, learning_rate, grad_scale, overflow
    _adamw(
        master.detach(), gradient, exp_avg, exp_avg_sq, copy, *scalars, *betas, eps, weight_decay
    )


@triton.jit
def _bias_correction(step: tl.tensor, BETA: tl.constexpr) -> tl.tensor:
    """Return 1 - beta ** step, from float64: in float32, early steps lose half their digits."""
    power = tl.exp(step.to(tl.float64) * tl.log(tl.full([], BETA, tl.float64)))
    return (1 - power).to(tl.float32)


@triton.jit
def _update(
    master: tl.tensor,
    gradient: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    copy: tl.tensor,
    step: tl.tensor,
    learning_rate: tl.tensor,
    grad_scale: tl.tensor,
    overflow: tl.tensor,
    size: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    WEIGHT_DECAY: tl.constexpr,
) -> None:
    if tl.load(overflow) != 0:
        return
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = offsets < size
    weight = tl.load(master + offsets, inside, 0.0)
    g = tl.load(gradient + offsets, inside, 0.0).to(tl.float32) / tl.load(grad_scale)
    m = tl.load(exp_avg + offsets, inside, 0.0) * BETA1 + g * (1 - BETA1)
    v = tl.load(exp_avg_sq + offsets, inside, 0.0) * BETA2 + g * (1 - BETA2) * g
    t, rate = tl.load(step) + 1, tl.load(learning_rate).to(tl.float32)
    direction = m / _bias_correction(t, BETA1) / (tl.sqrt(v / _bias_correction(t, BETA2)) + EPS)
    weight -= rate * (direction + weight * WEIGHT_DECAY)
    tl.store(master + offsets, weight, inside)
    tl.store(exp_avg + offsets, m, inside)
    tl.store(exp_avg_sq + offsets, v, inside)
    if copy is not None:
        tl.store(copy + offsets, weight, inside)


@torch.library.custom_op(
    "uniter::adamw_step", mutates_args=("master", "exp_avg", "exp_avg_sq", "copy", "step")
)
def _adamw(
    master: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    copy: Tensor | None,
    step: Tensor,
    learning_rate: Tensor,
    grad_scale: Tensor,
    overflow: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    buffers, size = (master, gradient, exp_avg, exp_avg_sq, copy), len(master)
    scalars, constants = (step, learning_rate, grad_scale, overflow), (beta1, beta2, eps)
    grid = (triton.cdiv(size, TILE.value),)
    launch(_update, grid, *buffers, *scalars, size, *constants, weight_decay)
    step += overflow == 0  # only now, since every program reads it
