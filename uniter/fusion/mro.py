"""Multimodal residual optimisation (Wörtwein et al., 2022), and the joint training it improves."""

import re
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import Any, ClassVar

import torch
from pydantic import JsonValue, PositiveInt
from torch import Tensor, nn

from uniter.config import Probability
from uniter.errors import UniterError
from uniter.fusion.base import (
    HIDDEN_DIM,
    DecisionFusion,
    FeatureFusion,
    Input,
    Link,
    LossFunction,
    ZeroLinear,
    decision_head,
)
from uniter.fusion.registry import build_fusion, find_fusion
from uniter.fusion.simple import Single
from uniter.model.layers import Float32Linear

MAX_MODALITIES = 8  # 255 branches


class Order(nn.Module):
    """The branches that see exactly i modalities. Its output, y_i, is the sum of their logits."""

    def __init__(self, branches: dict[tuple[int, ...], nn.Module], detach: bool) -> None:
        super().__init__()
        self.subsets, self.detach = list(branches), detach
        self.branches = nn.ModuleList(branches.values())

    def forward(self, inputs: list[Input]) -> Tensor:
        if self.detach:
            inputs = [modality.detach() for modality in inputs]
        pairs = zip(self.subsets, self.branches, strict=True)
        return reduce(torch.add, (branch([inputs[m] for m in subset]) for subset, branch in pairs))


class JointTraining(DecisionFusion):
    """A fusion with a branch for each subset of modalities, whose summed logits share one loss.

    A branch of several modalities starts with the feature fusion `branch`. With `detach`, only
    the unimodal branches send gradients to the inputs. Logits add up alike under every `link`.
    """

    separate = True
    detach_by_default: ClassVar[bool] = False
    last_layer: ClassVar[type[nn.Linear]] = Float32Linear

    def __init__(
        self,
        input_dims: Sequence[int],
        output_dim: int,
        *,
        link: Link = "sigmoid",
        hidden_dim: PositiveInt = HIDDEN_DIM,
        dropout: Probability = 0,
        branch: str = "concat",
        branch_options: dict[str, JsonValue] | None = None,
        detach: bool | None = None,
    ) -> None:
        super().__init__(input_dims, output_dim)
        modalities = len(input_dims)
        if modalities > MAX_MODALITIES:
            raise UniterError(
                f"{modalities} modalities would need {2**modalities - 1:,} branches. The limit is "
                f"{MAX_MODALITIES} modalities: concatenate some, or use another fusion."
            )
        self.temporal = find_fusion(branch, FeatureFusion).temporal
        detach = self.detach_by_default if detach is None else detach

        def build_branch(subset: tuple[int, ...]) -> nn.Module:
            widths = [input_dims[m] for m in subset]
            fusion = (
                build_fusion(branch, widths, hidden_dim, **branch_options or {})
                if len(subset) > 1
                else Single(widths, hidden_dim)
            )
            return decision_head(fusion, dropout, self.last_layer(hidden_dim, output_dim))

        self.orders = nn.ModuleList()
        for size in range(1, modalities + 1):
            subsets = combinations(range(modalities), size)
            branches = {subset: build_branch(subset) for subset in subsets}
            self.orders.append(Order(branches, detach=detach and size > 1))

    def by_order(self, inputs: Sequence[Input]) -> Tensor:
        """Return the logits of each order, y_1 to y_M, as [M, B, output_dim]."""
        inputs = self.prepare(inputs)
        return torch.stack([order(inputs) for order in self.orders])

    def fuse(self, inputs: list[Any]) -> Tensor:
        return self.by_order(inputs).sum(0)


class ResidualOptimisation(JointTraining):
    """MRO, in which each order has its own loss and learns only what the lower orders leave."""

    detach_by_default = True

    def loss(self, inputs: Sequence[Input], loss_fn: LossFunction) -> Tensor:
        first, *higher = self.by_order(inputs)
        logits, loss = first, loss_fn(first)
        for residual in higher:
            logits = logits.detach() + residual
            loss = loss + loss_fn(logits)
        return loss


class SequentialResidualOptimisation(JointTraining):
    """Sequential MRO. Stage i trains only order i + 1, whose output is zero until then."""

    detach_by_default = True
    last_layer = ZeroLinear

    @property
    def stages(self) -> int:  # type: ignore[override]
        return len(self.orders)

    def stage_of(self, parameter_name: str) -> int:
        """Return the stage that trains this parameter, which is 0 for any outside the fusion."""
        match = re.search(r"\borders\.(\d+)\.branches\.", parameter_name)
        return int(match[1]) if match else 0

    def by_order(self, inputs: Sequence[Input]) -> Tensor:
        inputs = self.prepare(inputs)
        return torch.stack([self._run_order(stage, inputs) for stage in range(self.stages)])

    def loss(self, inputs: Sequence[Input], loss_fn: LossFunction) -> Tensor:
        if not 0 <= self.stage < self.stages:
            raise UniterError(f"There is no stage {self.stage}. Use 0 to {self.stages - 1}.")
        inputs = self.prepare(inputs)
        so_far = (self._run_order(stage, inputs) for stage in range(self.stage + 1))
        return loss_fn(reduce(torch.add, so_far))

    def _run_order(self, stage: int, inputs: list[Input]) -> Tensor:
        """Run one order. All but the current one run without gradients or dropout."""
        order, current = self.orders[stage], stage == self.stage
        order.train(self.training and current)
        with torch.set_grad_enabled(torch.is_grad_enabled() and current):
            return order(inputs)
