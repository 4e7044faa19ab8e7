"""What every fusion has in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from uniter.errors import UniterError
from uniter.fusion.inputs import Input, as_vector, width_of


class Fusion(nn.Module):
    """A subclass defines `fuse`. Its options are the keyword-only arguments of its `__init__`.

    Two rules let a fusion live in a transformers model and under ZeRO-3: a module initialises its
    own parameters in `reset_parameters`, and reads them only while it is being called.

    Attributes:
        separate: it only makes sense on modalities that were encoded separately.
        temporal: it reads sequences step by step. Other fusions take their means.
        stages: how many stages it trains in, one after another.
        stage: the one being trained, counted from 0. The training loop sets it.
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
        """A [B, d] tensor or a `Padded` sequence for each modality -> [B, output_dim]."""
        return self.fuse(self.prepare(inputs))

    def fuse(self, inputs: list[Any]) -> Tensor:
        """`forward`, on what `prepare` gives."""
        raise NotImplementedError

    def prepare(self, inputs: Sequence[Input]) -> list[Any]:
        """Check the shapes and, unless the fusion is temporal, make each input a vector."""
        widths = [width_of(modality) for modality in inputs]
        if widths != self.input_dims:
            raise UniterError(
                f"The fusion takes inputs of widths {self.input_dims}, but was given {widths}."
            )
        return list(inputs) if self.temporal else [as_vector(modality) for modality in inputs]

    def readings(self, inputs: Sequence[Input]) -> dict[str, Tensor]:
        """How much each modality counts, as {name: [B, modalities]}, where the method can tell."""
        return {}

    def stage_of(self, parameter_name: str) -> int:
        """The stage that trains this parameter."""
        return 0


class FeatureFusion(Fusion):
    """Gives a vector, for a head to read."""
