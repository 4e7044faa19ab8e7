"""One modality alone: the baseline that a fusion has to beat."""

from collections.abc import Sequence

from torch import Tensor, nn

from uniter.errors import UniterError
from uniter.fusion.base import FeatureFusion


class Single(FeatureFusion):
    """A linear map of input number `modality`, counted from 0."""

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
