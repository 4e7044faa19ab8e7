"""Checks of each Triton kernel against its reference, on generated values in a run's shapes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from uniter.batch import Capacity, Layout, to_device
from uniter.loading.self_check import (
    ROUNDINGS,
    MismatchError,
    check_blocks,
    hardest_layout,
    require,
)
from uniter.model.config import UniterConfig
from uniter.objectives import wra
from uniter.train.engine.flat import FlatAdamW

FLOAT32_TOLERANCE = 1e-4
STANDARD_ERRORS = 6


def check_kernels(
    config: UniterConfig, capacity: Capacity, device: torch.device, dtype: torch.dtype
) -> None:
    """Raise `MismatchError` unless values, gradients and dropout's statistics are all right."""
    torch.manual_seed(0)
    layout = to_device(hardest_layout(capacity), device)
    states = torch.randn(capacity.tokens, config.hidden_size, device=device).to(dtype)
    check_blocks(config, layout, states)
    _check_attention_dropout(config.attention_probs_dropout_prob, layout, states)
    _check_norm_dropout(config.hidden_dropout_prob, states)
    _check_alignment(layout, states)
    _check_adamw(states)


def _check_attention_dropout(probability: float, layout: Layout, states: Tensor) -> None:
    from uniter.ops.kernels.attention import ShortAttention

    if not probability:
        return
    attention, lengths = ShortAttention(layout.segments), layout.segments.lengths
    heads = states.unflatten(1, (-1, 64))
    # Under uniform weights, one-hot values show whether each of a segment's first keys was kept.
    position = torch.from_numpy(np.concatenate([np.arange(n) for n in lengths])).to(states.device)
    length = torch.from_numpy(lengths.repeat(lengths)).to(states.device)
    keys = torch.arange(64, device=states.device)
    qkv = heads.new_zeros(len(heads), 3, *heads.shape[1:])
    qkv[:, 2] = position[:, None, None] == keys
    real = (keys < length[:, None, None]).expand_as(heads)

    def factors() -> Tensor:
        return (attention(qkv.requires_grad_(), probability).float() * length[:, None, None])[real]

    _check_masks("attention", factors, probability)
    # The context is linear in the values, so this holds only if backward has the same mask.
    context = attention(qkv, probability)
    [gradient] = torch.autograd.grad(context, qkv, context.detach())
    products = (gradient[:, 2].float() * qkv[:, 2]).sum((0, 2))
    squares = context.float().square().sum((0, 2))
    require("attention's gradient under dropout", products, squares, max(probability / 4, 0.01))


def _check_norm_dropout(probability: float, states: Tensor) -> None:
    from uniter.ops.kernels.norm import dropout_add_norm

    if not probability:
        return
    zeros = states.new_zeros(states.shape[1])

    def factors() -> Tensor:
        """Read the mask from two gradients: dropout scales the update's, not the residual's."""
        update, residual = (x.detach().requires_grad_() for x in (states * 0 + 64, states))
        output = dropout_add_norm(update, zeros, residual, zeros + 1, zeros, 1e-12, probability)
        d_update, d_residual = torch.autograd.grad(output, [update, residual], 64 * states.flip(0))
        ratio = d_update.float() / d_residual
        # A dropped place lies far below its row's mean, which shows the mask of the forward pass.
        seen = (d_residual.abs() > 1e-3) & ((ratio == 0).any(1) & (ratio > 0).any(1))[:, None]
        middle = (output.amin(1, keepdim=True) + output.amax(1, keepdim=True)) / 2
        if not torch.equal((output < middle)[seen], ratio[seen] == 0):
            raise MismatchError("LayerNorm's dropout had another mask in the backward pass")
        return ratio.where(d_residual.abs() > 1e-3, (output > middle) / (1 - probability))

    _check_masks("LayerNorm", factors, probability)


def _check_masks(where: str, factors: Callable[[], Tensor], probability: float) -> None:
    """Check the dropout `factors` that a call draws: 0 with this probability, and 1 on average."""
    first, second = factors().detach().flatten(), factors().detach().flatten()
    dropped = first == 0
    rates = {
        "dropped": (dropped, probability),
        "dropped in two draws": (dropped & (second == 0), probability**2),
        "dropped with their neighbour": (dropped[1:] & dropped[:-1], probability**2),
    }
    for what, (places, expected) in rates.items():
        rate = places.double().mean().item()
        if not abs(rate - expected) <= STANDARD_ERRORS * (expected / len(places)) ** 0.5 + 2**-16:
            raise MismatchError(f"{where}'s dropout left {rate:.2%} {what}, not {expected:.2%}")
    kept = first[~dropped]
    require(f"{where}'s dropout scale", kept, torch.full_like(kept, 1 / (1 - probability)), 0.02)


def _check_alignment(layout: Layout, states: Tensor) -> None:
    def results(kernels: bool) -> tuple[Tensor, Tensor]:
        leaf = states.detach().requires_grad_()
        distances = wra.distances(leaf, layout, kernels)
        return distances.detach(), torch.autograd.grad(64 * distances.sum(), leaf)[0]

    (distances, gradient), expected = results(kernels=True), results(kernels=False)
    require("IPOT's distance", distances, expected[0], FLOAT32_TOLERANCE)
    require("IPOT's gradient", gradient, expected[1], ROUNDINGS * torch.finfo(states.dtype).eps)


def _check_adamw(states: Tensor) -> None:
    """Compare three steps, of which the second overflows and must change nothing."""
    values, results = states.flatten().float(), []
    for kernels in True, False:
        master, half = 0.01 * values, torch.zeros_like(states).flatten()
        optimizer = FlatAdamW([{"params": [master]}], lr=0.01, eps=1e-6, weight_decay=0.1)
        optimizer.allocate_state([master])
        optimizer.uses_kernel = kernels
        for number in range(3):
            master.grad = values.roll(number)
            optimizer.update(values.new_tensor(2), values.new_tensor(number == 1), [half])
        results.append((master, half))
    (master, half), (expected, _) = results
    require("AdamW's step", master, expected, FLOAT32_TOLERANCE)
    require("AdamW's half-precision copy", half, expected, torch.finfo(half.dtype).eps)
