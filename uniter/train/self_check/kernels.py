"""Checks of each Triton kernel against its reference, on generated values in a run's shapes."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from uniter.batch import Capacity, Layout, to_device
from uniter.model.config import UniterConfig
from uniter.model.encoder import Encoder
from uniter.objectives import wra
from uniter.train.engine.flat import FlatAdamW
from uniter.train.self_check.job import MismatchError

ROUNDINGS = 4  # of half precision, by which an encoder's result may be off
FLOAT32_TOLERANCE = 1e-4
STANDARD_ERRORS = 6


def check_kernels(
    config: UniterConfig, capacity: Capacity, device: torch.device, dtype: torch.dtype
) -> None:
    """Raise `MismatchError` unless values, gradients and dropout's statistics are all right."""
    torch.manual_seed(0)
    layout = to_device(_hardest_layout(capacity), device)
    states = torch.randn(capacity.tokens, config.hidden_size, device=device).to(dtype)
    _check_blocks(config, layout, states)
    _check_attention_dropout(config.attention_probs_dropout_prob, layout, states)
    _check_norm_dropout(config.hidden_dropout_prob, states)
    _check_alignment(layout, states)
    _check_adamw(states)


def relative_error(values: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference over that of `expected`, or NaN if either holds one."""
    values, expected = values.float(), expected.float()
    return ((values - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def _require(what: str, values: Tensor, expected: Tensor, tolerance: float) -> None:
    error = relative_error(values, expected)
    # A few wrong rows among thousands would hardly move the norm.
    worst = ((values - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).item()
    if not (error <= tolerance and worst <= 2 * tolerance):
        raise MismatchError(f"{what} was off by {max(error, worst):.2%}")


def _hardest_layout(capacity: Capacity) -> Layout:
    """Lay out the longest sequence, an empty one, the shortest, and random ones while they fit."""
    longest = np.array([capacity.longest_text, capacity.longest_regions])
    drawn = np.random.default_rng(0).integers(1, longest + 1, (capacity.sequences, 2))
    lengths = np.vstack([longest, np.array([[0, 0], [1, 0], [1, 1]]), drawn])
    lengths = lengths[lengths.sum(1).cumsum() <= max(capacity.tokens, longest.sum())]
    text, regions = lengths.T
    room = Capacity.holding(text, regions)
    room = room._replace(tokens=max(room.tokens, capacity.tokens), sequences=len(lengths) + 1)
    return Layout.of(text, regions, room)


def _check_blocks(config: UniterConfig, layout: Layout, states: Tensor) -> None:
    """Compare a fused block with the library's in float32: whole, and pruned to some rows."""
    fused = Encoder(UniterConfig.from_dict(config.to_dict() | {"num_hidden_layers": 1}))
    for parameter in fused.parameters():
        # Of these sizes, attention is far from uniform and every bias matters.
        deviation = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.2
        parameter.data += deviation * torch.randn_like(parameter)
    fused.to(states).eval()
    reference = copy.deepcopy(fused).float()
    fused.use_kernels()

    def results(encoder: Encoder, inputs: Tensor, rows: Tensor | None) -> dict[str, Tensor]:
        leaves = {"input": inputs.detach().requires_grad_(), **dict(encoder.named_parameters())}
        output = encoder(leaves["input"], layout, rows)
        direction = states[: len(output)].flip(0, 1).to(output.dtype)
        gradients = torch.autograd.grad(output, list(leaves.values()), direction)
        named = zip(leaves, gradients, strict=True)
        return {"output": output.detach()} | {f"gradient of {k}": v for k, v in named}

    tolerance = ROUNDINGS * torch.finfo(states.dtype).eps
    for rows in None, layout.starts:
        expected = results(reference, states.float(), rows)
        for name, values in results(fused, states, rows).items():
            _require(f"a fused block's {name}", values, expected[name], tolerance)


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
    _require("attention's gradient under dropout", products, squares, max(probability / 4, 0.01))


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
    _require(f"{where}'s dropout scale", kept, torch.full_like(kept, 1 / (1 - probability)), 0.02)


def _check_alignment(layout: Layout, states: Tensor) -> None:
    def results(kernels: bool) -> tuple[Tensor, Tensor]:
        leaf = states.detach().requires_grad_()
        distances = wra.distances(leaf, layout, kernels)
        return distances.detach(), torch.autograd.grad(64 * distances.sum(), leaf)[0]

    (distances, gradient), expected = results(kernels=True), results(kernels=False)
    _require("IPOT's distance", distances, expected[0], FLOAT32_TOLERANCE)
    _require("IPOT's gradient", gradient, expected[1], ROUNDINGS * torch.finfo(states.dtype).eps)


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
    _require("AdamW's step", master, expected, FLOAT32_TOLERANCE)
    _require("AdamW's half-precision copy", half, expected, torch.finfo(half.dtype).eps)
