"""Small layers that the encoder and the heads share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.model.config import UniterConfig
from uniter.ops.dropout import dropout


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training else values


class Linear(nn.Linear):
    """On a CPU, torch's fills the output with the bias first, which is slower than adding it."""

    def forward(self, values: Tensor) -> Tensor:
        if values.is_cpu:
            return F.linear(values, self.weight).add_(self.bias)
        return super().forward(values)


class LayerNorm(nn.LayerNorm):
    """Trains in float32 on a CPU.

    Torch's CPU kernel sums the weight and bias gradients in the input's precision, and in bf16 the
    sum stops growing after a few hundred rows.
    """

    def forward(self, values: Tensor) -> Tensor:
        if not (values.is_cpu and torch.is_grad_enabled()):
            return super().forward(values)
        wide, weight, bias = map(_at_least_float32, (values, self.weight, self.bias))
        return F.layer_norm(wide, self.normalized_shape, weight, bias, self.eps).to(values.dtype)


class SmallEmbedding(nn.Embedding):
    """Sums its gradient in float32. Thousands of tokens share a row, too many to add in bf16."""

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, _at_least_float32(self.weight)).to(self.weight.dtype)


class Float32Linear(nn.Linear):
    """For scores that are ranked: in bf16, many would tie."""

    def forward(self, values: Tensor) -> Tensor:
        return F.linear(*map(_at_least_float32, (values, self.weight, self.bias)))


def mlp(
    config: UniterConfig,
    width: int,
    outputs: int | None = None,
    activation: type[nn.Module] = nn.GELU,
) -> nn.Sequential:
    """The original's head: a linear layer to `width`, activation, LayerNorm, and `outputs`."""
    norm = LayerNorm(width, config.layer_norm_eps)
    last = [nn.Linear(width, outputs)] if outputs else []
    return nn.Sequential(nn.Linear(config.hidden_size, width), activation(), norm, *last)


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
