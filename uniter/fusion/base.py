"""The base classes of fusions, and their inputs: a vector or a padded sequence per modality."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from uniter.errors import UniterError
from uniter.model.layers import Dropout, Float32Linear

HIDDEN_DIM = 256  # the default width of a decision fusion's heads


class Padded(NamedTuple):
    """A batch of sequences: `values` [B, T, d], and a `mask` [B, T] that is true at real steps."""

    values: Tensor
    mask: Tensor

    def zeroed(self) -> Tensor:
        """Return the values with zeros at padding."""
        return torch.where(self.mask[..., None], self.values, 0)

    def detach(self) -> "Padded":
        return Padded(self.values.detach(), self.mask)


Input = Tensor | Padded
Link = Literal["softmax", "sigmoid", "identity"]
LossFunction = Callable[[Tensor], Tensor]


class Fusion(nn.Module):
    """The base of all fusions. A subclass defines `fuse`, and takes its options in `__init__`.

    Two rules let a fusion live in a transformers model and under ZeRO-3: a module initialises its
    own parameters in `reset_parameters`, and reads them only while it is being called.

    Attributes:
        separate: whether the modalities should be encoded without attending to each other.
        temporal: whether it reads sequences step by step. Other fusions take their means.
        stages: how many stages it trains in, one after another.
        stage: the stage being trained, counted from 0. The training loop sets it.
    """

    separate: ClassVar[bool] = False
    temporal = False
    stages = 1
    stage = 0

    def __init__(self, input_dims: Sequence[int], output_dim: int) -> None:
        super().__init__()
        if min([*input_dims, output_dim]) < 1 or not input_dims:
            raise UniterError(
                f"Cannot fuse inputs of widths {list(input_dims)} to width {output_dim}. "
                "Give at least one input, and widths of at least 1."
            )
        self.input_dims = list(input_dims)
        self.output_dim = output_dim

    def forward(self, inputs: Sequence[Input]) -> Tensor:
        """Map a [B, d] tensor or a `Padded` sequence for each modality to [B, output_dim]."""
        return self.fuse(self.prepare(inputs))

    def fuse(self, inputs: list[Any]) -> Tensor:
        """Map inputs that have been through `prepare` to [B, output_dim]."""
        raise NotImplementedError

    def prepare(self, inputs: Sequence[Input]) -> list[Any]:
        """Check the shapes and, unless the fusion is temporal, make each input a vector."""
        widths = list(map(_checked_width, inputs))
        if widths != self.input_dims:
            raise UniterError(
                f"The fusion takes inputs of widths {self.input_dims}, but was given {widths}."
            )
        return list(inputs if self.temporal else map(as_vector, inputs))

    def readings(self, inputs: Sequence[Input]) -> dict[str, Tensor]:
        """Return the gates or weights of the modalities, if any, as {name: [B, modalities]}."""
        return {}

    def stage_of(self, parameter_name: str) -> int:
        """Return the stage that trains this parameter."""
        return 0


class FeatureFusion(Fusion):
    """A fusion whose output is a vector for a head to read."""


class DecisionFusion(Fusion):
    """A fusion that has its own heads, and whose output is logits in at least float32."""

    def loss(self, inputs: Sequence[Input], loss_fn: LossFunction) -> Tensor:
        """Return the training loss, in the shape that `loss_fn(logits)` has."""
        return loss_fn(self(inputs))


class ZeroLinear(Float32Linear):
    """A linear layer whose weights start at zero."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


def decision_head(first: nn.Module, dropout: float, last: nn.Module) -> nn.Sequential:
    return nn.Sequential(first, nn.ReLU(), Dropout(dropout), last)


def as_vector(modality: Input) -> Tensor:
    """Return [B, d]: for a sequence, the mean of its real steps, or zeros if it has none."""
    if isinstance(modality, Tensor):
        return modality
    values, mask = modality
    total = modality.zeroed().sum(1, dtype=torch.promote_types(values.dtype, torch.float32))
    return (total / mask.sum(1, keepdim=True).clamp(min=1)).to(values.dtype)


def as_sequence(modality: Input) -> Padded:
    """Return the input as a sequence. A vector becomes one step."""
    if isinstance(modality, Padded):
        return modality
    return Padded(modality[:, None], torch.ones_like(modality[:, :1], dtype=torch.bool))


def take_rows(modality: Input, rows: Tensor) -> Input:
    if isinstance(modality, Tensor):
        return modality[rows]
    return Padded(modality.values[rows], modality.mask[rows])


def _checked_width(modality: Input) -> int:
    if isinstance(modality, Tensor) and modality.ndim == 2:
        return modality.shape[1]
    if isinstance(modality, Padded):
        values, mask = modality
        if values.ndim == 3 and mask.shape == values.shape[:2] and mask.dtype == torch.bool:
            return values.shape[2]
    raise UniterError(
        "Give each of a fusion's inputs as a tensor [batch, width], or as "
        "Padded(values [batch, steps, width], boolean mask [batch, steps])."
    )
