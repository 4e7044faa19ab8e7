"""The gated multimodal unit (Arevalo et al., 2017)."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from uniter.errors import UniterError
from uniter.fusion.base import FeatureFusion
from uniter.fusion.inputs import Input


class GatedMultimodalUnit(FeatureFusion):
    """sum_m z_m * tanh(W_m x_m), where the gates z_m = sigmoid(Z_m x) read all modalities.

    The `bimodal` form, the default for two inputs, has one gate: z_2 = 1 - z_1.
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
        """-> [B, gates * output_dim], from one GEMM."""
        return self.gate(torch.cat(inputs, 1)).sigmoid()

    def readings(self, inputs: Sequence[Input]) -> dict[str, Tensor]:
        z = self.gates(self.prepare(inputs)).unflatten(1, (-1, self.output_dim)).mean(2)
        return {"gate": torch.cat([z, 1 - z], 1) if self.bimodal else z}
