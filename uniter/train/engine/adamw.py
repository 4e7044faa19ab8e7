"""AdamW on flat buffers, by torch's fused operator or by our kernel."""

from typing import Any

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")


class FlatAdamW(torch.optim.AdamW):
    """Each group has one flat float32 parameter. `step` is still torch's own."""

    uses_kernel = False

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, fused=True, **options)

    def state_of(self, master: Tensor) -> dict[str, Tensor]:
        """Torch would allocate this in the first step, which is too late to restore it."""
        if not self.state[master]:
            moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
            self.state[master] = {"step": master.new_zeros(())} | moments
        return self.state[master]

    @torch.no_grad()
    def update(self, grad_scale: Tensor, overflow: Tensor, copies: list[Tensor]) -> None:
        """Step on the gradients over `grad_scale`, unless `overflow`. This never waits for a GPU.

        Args:
            copies: for each group, what takes the new weights in the model's precision.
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
            state = self.state_of(master)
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
