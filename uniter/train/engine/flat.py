"""A model's parameters as views of one flat buffer for each optimiser group.

Clipping, AdamW and DeepSpeed then work on two tensors instead of two hundred. The model stays an
ordinary module, and does not know.
"""

from itertools import accumulate

import torch
from torch import Tensor

from uniter.train.engine.base import Group, Tensors

# Each parameter starts at a multiple of this, as matrix kernels and compiled code expect.
ALIGNMENT = 256


class FlatGroup:
    """
    Attributes:
        gradient: flat and float32 in any precision, so that packs add up without loss.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.parameters = group.parameters
        sizes = (-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in self.parameters.values())
        *self._offsets, size = accumulate(sizes, initial=0)
        self.gradient = torch.zeros(size, device=device)
        self.gradient_views = list(self.views(self.gradient).values())

    def views(self, flat: Tensor) -> Tensors:
        return {
            name: flat[offset : offset + parameter.numel()].view(parameter.shape)
            for (name, parameter), offset in zip(
                self.parameters.items(), self._offsets, strict=True
            )
        }

    def flatten(self, tensors: Tensors) -> Tensor:
        flat = torch.zeros_like(self.gradient)
        for name, view in self.views(flat).items():
            view.copy_(tensors[name])
        return flat

    def unflatten(self, flat: Tensor) -> Tensors:
        return {name: view.to("cpu", copy=True) for name, view in self.views(flat.detach()).items()}

    def bind(self, flat: Tensor) -> None:
        """Make the model's parameters views of `flat`."""
        for name, view in self.views(flat.detach()).items():
            self.parameters[name].data = view


def backward(loss: Tensor, groups: list[FlatGroup], first: bool) -> None:
    """Add the loss's gradient to the groups' flat gradients; if `first`, replace them."""
    parameters = [p for group in groups for p in group.parameters.values()]
    views = [view for group in groups for view in group.gradient_views]
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    pairs = list(zip(views, gradients, strict=True))
    into, values = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    if not first:
        torch._foreach_add_(into, values)
        return
    torch._foreach_copy_(into, values)
    if idle := [view for view, gradient in pairs if gradient is None]:
        torch._foreach_zero_(idle)


def gradient_norm(groups: list[FlatGroup]) -> Tensor:
    return torch.cat([row_norms(group.gradient) for group in groups]).double().norm().float()


def row_norms(flat: Tensor) -> Tensor:
    """A short float32 vector with the norm of `flat`.

    On a CPU, one float32 sum of a hundred million squares is off by a percent, and a float64 copy
    of them all costs as much as AdamW.
    """
    rows, rest = flat.tensor_split([len(flat) - len(flat) % ALIGNMENT])
    norms = torch.linalg.vector_norm(rows.view(-1, ALIGNMENT), dim=1, dtype=torch.float32)
    return torch.cat([norms, rest])
