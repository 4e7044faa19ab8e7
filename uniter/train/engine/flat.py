"""A model's parameters as views of one flat buffer for each optimiser group, and AdamW for them.

Clipping, AdamW and DeepSpeed then work on two tensors instead of two hundred. The model stays an
ordinary module.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

# Each parameter starts at a multiple of this, as matrix kernels and compiled code expect.
ALIGNMENT = 256
MOMENTS = ("exp_avg", "exp_avg_sq")

Tensors = dict[str, Tensor]


class FlatGroup:
    """The places of one optimiser group's parameters in a flat buffer, and their flat gradient."""

    def __init__(self, parameters: dict[str, nn.Parameter], device: torch.device) -> None:
        self.parameters = parameters
        sizes = (-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in parameters.values())
        *self._offsets, size = accumulate(sizes, initial=0)
        # It is float32 in any precision, so that packs add up without loss.
        self.gradient = torch.zeros(size, device=device)
        self.gradient_views = list(self._views(self.gradient).values())

    def flatten(self, tensors: Tensors) -> Tensor:
        flat = torch.zeros_like(self.gradient)
        for name, view in self._views(flat).items():
            view.copy_(tensors[name])
        return flat

    def unflatten(self, flat: Tensor) -> Tensors:
        """Copy each parameter's part of `flat` to the CPU."""
        return {name: view.to("cpu", copy=True) for name, view in self._views(flat).items()}

    def bind(self, flat: Tensor) -> None:
        """Make the model's parameters views of `flat`."""
        for name, view in self._views(flat).items():
            self.parameters[name].data = view

    def _views(self, flat: Tensor) -> Tensors:
        return {
            name: flat.detach()[offset : offset + p.numel()].view(p.shape)
            for (name, p), offset in zip(self.parameters.items(), self._offsets, strict=True)
        }


def backward(loss: Tensor, groups: list[FlatGroup], first: bool) -> None:
    """Add the loss's gradient to the groups' flat gradients, or replace them if it is `first`."""
    parameters = [p for group in groups for p in group.parameters.values()]
    views = [view for group in groups for view in group.gradient_views]
    pairs = list(zip(views, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True))
    used, gradients = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    (torch._foreach_copy_ if first else torch._foreach_add_)(used, gradients)
    if first and (unused := [view for view, gradient in pairs if gradient is None]):
        torch._foreach_zero_(unused)


def row_norms(flat: Tensor) -> Tensor:
    """Return a short float32 vector that has the same norm as `flat`.

    On a CPU, one float32 sum of a hundred million squares is off by a percent, and a float64 copy
    of them all costs as much as AdamW.
    """
    rows, rest = flat.tensor_split([len(flat) - len(flat) % ALIGNMENT])
    norms = torch.linalg.vector_norm(rows.view(-1, ALIGNMENT), dim=1, dtype=torch.float32)
    return torch.cat([norms, rest])


class FlatAdamW(torch.optim.AdamW):
    """Fused AdamW with an `update` for groups of one flat parameter. DeepSpeed calls `step`."""

    uses_kernel = False  # our Triton kernel, in place of torch's operator

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, fused=True, **options)

    def allocate_state(self, masters: Iterable[Tensor]) -> None:
        """Make the moments now. Torch waits for the first step, too late to restore them."""
        for master in masters:
            if not self.state[master]:
                moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
                self.state[master] = {"step": master.new_zeros(())} | moments

    @torch.no_grad()
    def update(self, grad_scale: Tensor, overflow: Tensor, copies: list[Tensor]) -> None:
        """Step on the gradients over `grad_scale`, unless `overflow`. This never waits for a GPU.

        Args:
            copies: for each group, the buffer that takes the new weights in the model's precision.
        """
        masters = [master for group in self.param_groups for master in group["params"]]
        if not self.uses_kernel:
            # Fused AdamW divides by `grad_scale` and skips on `found_inf`, in the pass it makes.
            vars(self).update(grad_scale=grad_scale, found_inf=overflow)
            self.step()
            if copies[0].dtype != torch.float32:
                torch._foreach_copy_(copies, masters)
            return
        from uniter.ops.kernels.adamw import adamw_step

        for group, master, copy in zip(self.param_groups, masters, copies, strict=True):
            state = self.state[master]
            adamw_step(
                master,
                master.grad,
                state["exp_avg"],
                state["exp_avg_sq"],
                copy=None if copy.dtype == torch.float32 else copy,
                step=state["step"],
                learning_rate=torch.full_like(overflow, group["lr"]),
                grad_scale=grad_scale,
                overflow=overflow,
                **{name: group[name] for name in ("betas", "eps", "weight_decay")},
            )
