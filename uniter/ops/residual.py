"""A linear layer at the start of a residual branch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def branch(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return `F.linear(states, weight, bias)`, and `states` again for the residual.

    The backward pass adds the two gradients of `states` within its matrix product, where autograd
    would make another pass. It does so in place, so the residual's gradient must not be shared.
    """
    if torch.compiler.is_compiling():
        return F.linear(states, weight, bias), states
    return _Branch.apply(states, weight, bias)


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(states, weight)
        return F.linear(states, weight, bias), states.view_as(states)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_residual: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        for_states, for_weight, for_bias = ctx.needs_input_grad
        return (
            d_residual.addmm_(d_output, weight) if for_states else None,
            d_output.T @ states if for_weight else None,
            d_output.sum(0) if for_bias else None,
        )
