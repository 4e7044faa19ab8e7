"""Small layers that the encoder and the heads share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.model.config import UniterConfig
from uniter.ops.dropout import dropout


class Dropout(nn.Dropout):
    """Dropout that draws its masks faster on a CPU."""

    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training else values


class Linear(nn.Linear):
    """A linear layer that adds its bias afterwards on a CPU, which is faster than torch's way."""

    def forward(self, values: Tensor) -> Tensor:
        if values.is_cpu:
            return F.linear(values, self.weight).add_(self.bias)
        return super().forward(values)


class LayerNorm(nn.LayerNorm):
    """A LayerNorm that trains in float32 on a CPU.

    Torch's CPU kernel sums the weight and bias gradients in the input's precision, and in bf16 the
    sum stops growing after a few hundred rows.
    """

    def forward(self, values: Tensor) -> Tensor:
        if not (values.is_cpu and torch.is_grad_enabled()):
            return super().forward(values)
        wide, weight, bias = map(_at_least_float32, (values, self.weight, self.bias))
        return F.layer_norm(wide, self.normalized_shape, weight, bias, self.eps).to(values.dtype)


class SmallEmbedding(nn.Embedding):
    """An embedding whose gradient is summed in float32, since thousands of tokens share a row."""

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, _at_least_float32(self.weight)).to(self.weight.dtype)


class Float32Linear(nn.Linear):
    """A linear layer that computes in at least float32. In bf16, many ranked scores would tie."""

    def forward(self, values: Tensor) -> Tensor:
        return F.linear(*map(_at_least_float32, (values, self.weight, self.bias)))


class Constant:
    """Numbers from a config. As a buffer, they would be rounded when the model is cast."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self._tensors: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if torch.compiler.is_exporting():  # whose tensors have no values, and must not be kept
            return torch.tensor(self.values, device=device)
        if device not in self._tensors:
            self._tensors[device] = torch.tensor(self.values, device=device)
        return self._tensors[device]


def mlp(
    config: UniterConfig,
    width: int,
    outputs: int | None = None,
    activation: type[nn.Module] = nn.GELU,
) -> nn.Sequential:
    """Build the original's head: linear to `width`, activation, LayerNorm, linear to `outputs`."""
    norm = LayerNorm(width, config.layer_norm_eps)
    last = [nn.Linear(width, outputs)] if outputs else []
    return nn.Sequential(nn.Linear(config.hidden_size, width), activation(), norm, *last)


def linear_with_residual(
    states: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `F.linear(states, weight, bias)`, and `states` again for the residual.

    The backward pass adds the two gradients of `states` within its matrix product, where autograd
    would make another pass. It does so in place, so the residual's gradient must not be shared.
    """
    if torch.compiler.is_compiling():
        return F.linear(states, weight, bias), states
    return _LinearWithResidual.apply(states, weight, bias)


class _LinearWithResidual(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(states, weight)
        return F.linear(states, weight, bias), states.view_as(states)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_residual: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        needs_states, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            d_residual.addmm_(d_output, weight) if needs_states else None,
            d_output.T @ states if needs_weight else None,
            d_output.sum(0) if needs_bias else None,
        )


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
