"""The fusions of one layer: a single modality, concatenation, a sum and a gated sum."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from uniter.errors import UniterError
from uniter.fusion.base import FeatureFusion, Input


class Single(FeatureFusion):
    """A linear map of the input `modality`, counted from 0: the baseline for a fusion to beat."""

    def __init__(self, input_dims: Sequence[int], output_dim: int, *, modality: int = 0) -> None:
        super().__init__(input_dims, output_dim)
        if not 0 <= modality < len(input_dims):
            raise UniterError(
                f"There is no modality {modality}. Use a number from 0 to {len(input_dims) - 1}."
            )
        self.modality = modality
        self.projection = nn.Linear(input_dims[modality], output_dim)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        return self.projection(inputs[self.modality])


class Concat(FeatureFusion):
    """The concatenated inputs, through a linear layer unless they are `output_dim` wide already."""

    def __init__(self, input_dims: Sequence[int], output_dim: int) -> None:
        super().__init__(input_dims, output_dim)
        width = sum(input_dims)
        self.projection = nn.Identity() if width == output_dim else nn.Linear(width, output_dim)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        return self.projection(torch.cat(inputs, 1))


class LinearSum(FeatureFusion):
    """The sum of a linear map of each modality: sum_m W_m x_m + b."""

    def __init__(self, input_dims: Sequence[int], output_dim: int) -> None:
        super().__init__(input_dims, output_dim)
        self.projections = nn.ModuleList(
            nn.Linear(width, output_dim, bias=m == 0) for m, width in enumerate(input_dims)
        )

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        return reduce(torch.add, (W(x) for W, x in zip(self.projections, inputs, strict=True)))


class GatedMultimodalUnit(FeatureFusion):
    """The gated multimodal unit (Arevalo et al., 2017): sum_m z_m * tanh(W_m x_m).

    The gates z_m = sigmoid(Z_m x) read all modalities. The `bimodal` form, which is the default
    for two inputs, has one gate: z_2 = 1 - z_1.
    """

    def __init__(
        self, input_dims: Sequence[int], output_dim: int, *, bimodal: bool | None = None
    ) -> None:
        super().__init__(input_dims, output_dim)
        modalities = len(input_dims)
        if bimodal and modalities != 2:
            raise UniterError(
                f"A bimodal GMU takes 2 modalities, not {modalities}. Leave out `bimodal`."
            )
        self.bimodal = modalities == 2 if bimodal is None else bimodal
        self.projections = nn.ModuleList(nn.Linear(d, output_dim, bias=False) for d in input_dims)
        gates = 1 if self.bimodal else modalities
        self.gate = nn.Linear(sum(input_dims), gates * output_dim, bias=False)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        h = [W(x).tanh() for W, x in zip(self.projections, inputs, strict=True)]
        z = self.gates(inputs)
        if self.bimodal:
            return h[1] + z * (h[0] - h[1])
        return reduce(torch.add, map(torch.mul, z.split(self.output_dim, 1), h))

    def gates(self, inputs: list[Tensor]) -> Tensor:
        """Return all gates side by side, [B, gates * output_dim], from one matrix product."""
        return self.gate(torch.cat(inputs, 1)).sigmoid()

    def readings(self, inputs: Sequence[Input]) -> dict[str, Tensor]:
        z = self.gates(self.prepare(inputs)).unflatten(1, (-1, self.output_dim)).mean(2)
        return {"gate": torch.cat([z, 1 - z], 1) if self.bimodal else z}
