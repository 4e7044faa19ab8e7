"""Mixtures of experts: each modality has its own head, and their predictions are mixed."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from uniter.config import Probability
from uniter.fusion.base import (
    HIDDEN_DIM,
    DecisionFusion,
    Input,
    Link,
    LossFunction,
    ZeroLinear,
    decision_head,
)
from uniter.model.layers import Float32Linear


class Mixture(DecisionFusion):
    """The base of mixtures. It returns the logits of sum_m g_m p_m, for predictions p_m."""

    def __init__(
        self,
        input_dims: Sequence[int],
        output_dim: int,
        *,
        link: Link = "sigmoid",
        hidden_dim: PositiveInt = HIDDEN_DIM,
        dropout: Probability = 0,
    ) -> None:
        super().__init__(input_dims, output_dim)
        self.link = link
        self.experts = nn.ModuleList(
            decision_head(
                nn.Linear(width, hidden_dim), dropout, Float32Linear(hidden_dim, output_dim)
            )
            for width in input_dims
        )
        self.build_gate()

    def build_gate(self) -> None:
        """Add the modules that `log_gates` needs."""

    def log_gates(self, inputs: list[Tensor]) -> Tensor | float:
        """Return log g, which broadcasts to [B, M, output_dim]."""
        raise NotImplementedError

    def expert_logits(self, inputs: list[Tensor]) -> list[Tensor]:
        return [expert(x) for expert, x in zip(self.experts, inputs, strict=True)]

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        logits, log_gates = torch.stack(self.expert_logits(inputs), 1), self.log_gates(inputs)

        def mixed(log_probabilities: Tensor) -> Tensor:
            return (log_gates + log_probabilities).logsumexp(1)

        match self.link:
            case "sigmoid":
                return mixed(F.logsigmoid(logits)) - mixed(F.logsigmoid(-logits))
            case "softmax":
                # With a gate for each label, the mixture does not sum to one by itself.
                return mixed(logits.log_softmax(2)).log_softmax(1)
            case "identity":
                return (math.e**log_gates * logits).sum(1)


class AverageProbability(Mixture):
    """An even mixture. Each expert trains on its own loss, as a separate model would."""

    def log_gates(self, inputs: list[Tensor]) -> float:
        return -math.log(len(inputs))

    def loss(self, inputs: Sequence[Input], loss_fn: LossFunction) -> Tensor:
        return torch.stack(list(map(loss_fn, self.expert_logits(self.prepare(inputs))))).sum(0)


class TiedMixtureOfExperts(Mixture):
    """A mixture with one gate for all labels, g = softmax(G [x_1; ...; x_M]). It starts even."""

    tied: ClassVar[bool] = True

    def build_gate(self) -> None:
        gates = 1 if self.tied else self.output_dim
        self.gate = ZeroLinear(sum(self.input_dims), len(self.input_dims) * gates)

    def log_gates(self, inputs: list[Tensor]) -> Tensor:
        return self.gate(torch.cat(inputs, 1)).unflatten(1, (len(inputs), -1)).log_softmax(1)

    def readings(self, inputs: Sequence[Input]) -> dict[str, Tensor]:
        return {"gate": self.log_gates(self.prepare(inputs)).exp().mean(2)}


class UntiedMixtureOfExperts(TiedMixtureOfExperts):
    """A mixture with a gate for each label."""

    tied = False
