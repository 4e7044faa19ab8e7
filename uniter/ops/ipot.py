"""IPOT, the inexact proximal point method for optimal transport (Xie et al., 2020)."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

BETA = 0.5
ITERATIONS = 50
ITERATIONS_PER_CALL = 5  # all fifty would take minutes to compile.


def reference_ipot(cost: Tensor) -> Tensor:
    """Return the transport plan for one cost matrix [M, N], between uniform marginals."""
    m, n = cost.shape
    kernel, plan, sigma = torch.exp(-cost / BETA), torch.ones_like(cost), cost.new_full((m,), 1 / m)
    for _ in range(ITERATIONS):
        q = kernel * plan
        delta = 1 / (n * (sigma @ q))
        sigma = 1 / (m * (q @ delta))
        plan = sigma[:, None] * q * delta
    return plan


@torch.no_grad()
def ipot(cost: Tensor, row_mask: Tensor, column_mask: Tensor, compiled: bool = False) -> Tensor:
    """Solve a padded batch of problems as `reference_ipot` does. Plans are zero at padding.

    Args:
        cost: [B, M, N], finite.
        row_mask, column_mask: [B, M] and [B, N], true where real. A problem may be empty.
        compiled: whether to fuse the iterations, whose launches are most of their time on a GPU.
    """
    rows, columns = row_mask[:, :, None], column_mask[:, None, :]
    row_mass = (rows / rows.sum(1, keepdim=True).clamp(min=1)).to(cost.dtype)
    column_mass = (columns / columns.sum(2, keepdim=True).clamp(min=1)).to(cost.dtype)
    kernel = torch.exp(-cost / BETA) * (rows & columns)
    iterate = _compiled_iterations() if compiled else _iterations
    plan, sigma = torch.ones_like(cost), row_mass.clone()
    for _ in range(ITERATIONS // ITERATIONS_PER_CALL):
        plan, sigma = iterate(plan, sigma, kernel, row_mass, column_mass)
    return plan


def _iterations(
    plan: Tensor, sigma: Tensor, kernel: Tensor, row_mass: Tensor, column_mass: Tensor
) -> tuple[Tensor, Tensor]:
    # Padding has no mass, and this keeps its 0 / 0 at 0 without moving any real sum.
    tiny = torch.finfo(plan.dtype).tiny
    for _ in range(ITERATIONS_PER_CALL):
        plan *= kernel
        plan *= column_mass / (sigma * plan).sum(1, keepdim=True).add_(tiny)
        sigma = row_mass / plan.sum(2, keepdim=True).add_(tiny)
        plan *= sigma
    return plan, sigma


@cache
def _compiled_iterations() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_iterations)
