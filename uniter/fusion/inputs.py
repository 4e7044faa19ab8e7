"""What a fusion takes from each modality: a vector or a padded sequence."""

from typing import NamedTuple

import torch
from torch import Tensor

from uniter.errors import UniterError


class Padded(NamedTuple):
    """`values` [B, T, d], of which the steps that are true in `mask` [B, T] are real."""

    values: Tensor
    mask: Tensor

    def zeroed(self) -> Tensor:
        """The values, with zeros for padding."""
        return torch.where(self.mask[..., None], self.values, 0)

    def detach(self) -> "Padded":
        return Padded(self.values.detach(), self.mask)


Input = Tensor | Padded


def as_vector(modality: Input) -> Tensor:
    """-> [B, d]. A sequence gives the mean of its real steps, and zeros if it has none."""
    if isinstance(modality, Tensor):
        return modality
    wide = torch.promote_types(modality.values.dtype, torch.float32)
    total = modality.zeroed().sum(1, dtype=wide)
    return (total / modality.mask.sum(1, keepdim=True).clamp(min=1)).to(modality.values.dtype)


def take_rows(modality: Input, rows: Tensor) -> Input:
    if isinstance(modality, Tensor):
        return modality[rows]
    return Padded(modality.values[rows], modality.mask[rows])


def width_of(modality: Input) -> int:
    """d, after checking that the input has one of the two forms."""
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


def as_sequence(modality: Input) -> Padded:
    """A vector is a sequence of one step."""
    if isinstance(modality, Padded):
        return modality
    return Padded(modality[:, None], modality.new_ones(len(modality), 1, dtype=torch.bool))
