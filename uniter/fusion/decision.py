"""The base of fusions that own several heads and combine their predictions."""

from collections.abc import Callable, Sequence
from typing import Literal

from torch import Tensor, nn

from uniter.fusion.base import Fusion
from uniter.fusion.inputs import Input
from uniter.model.layers import Dropout, Float32Linear

Link = Literal["softmax", "sigmoid", "identity"]
LossFunction = Callable[[Tensor], Tensor]

HIDDEN_DIM = 256


class DecisionFusion(Fusion):
    """Gives `output_dim` logits, in at least float32, which a link turns into predictions."""

    def loss(self, inputs: Sequence[Input], loss_fn: LossFunction) -> Tensor:
        """The training loss, in the shape that `loss_fn(logits)` gives."""
        return loss_fn(self(inputs))


class ZeroLinear(Float32Linear):
    """Starts at zero."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


def predictor(first: nn.Module, dropout: float, last: nn.Module) -> nn.Sequential:
    return nn.Sequential(first, nn.ReLU(), Dropout(dropout), last)
