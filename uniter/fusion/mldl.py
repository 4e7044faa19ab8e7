"""Multimodal label distribution learning (Ren et al., 2022), static and temporal."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from uniter.errors import UniterError
from uniter.fusion.base import FeatureFusion, Input, Padded, as_sequence, as_vector

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class LabelDistributionFusion(FeatureFusion):
    """Static MLDL: a linear map of x_F = [d_1 u_1; ...; d_M u_M], with u_m = phi(W_m x_m + b_m).

    The last input is the side information, and alone decides the weights d. With `fuse_side` it
    is also one of the modalities. That is the default for two inputs, where there would otherwise
    be nothing to weigh.
    """

    def __init__(
        self,
        input_dims: Sequence[int],
        output_dim: int,
        *,
        hidden_dim: PositiveInt = 128,
        activation: Literal["tanh", "relu"] = "tanh",
        fuse_side: bool | None = None,
    ) -> None:
        super().__init__(input_dims, output_dim)
        if fuse_side is None:
            fuse_side = len(input_dims) == 2
        widths = self.input_dims if fuse_side else self.input_dims[:-1]
        if len(widths) < 2:
            raise UniterError(
                "MLDL needs at least two modalities to weigh. The last input is the side "
                "information, and counts only with `fuse_side`."
            )
        self.modalities, self.hidden_dim = len(widths), hidden_dim
        self.phi = ACTIVATIONS[activation]()
        self.gate = nn.Sequential(
            nn.Linear(input_dims[-1], hidden_dim),
            ACTIVATIONS[activation](),
            nn.Linear(hidden_dim, hidden_dim),
            ACTIVATIONS[activation](),
            nn.Linear(hidden_dim, self.modalities),
        )
        widths, fused_width = self.build_recurrence(widths)
        self.projections = nn.ModuleList(nn.Linear(width, hidden_dim) for width in widths)
        self.output = nn.Linear(fused_width, output_dim)

    def build_recurrence(self, widths: list[int]) -> tuple[list[int], int]:
        """Add any LSTMs, and return the input widths of `projections` and of `output`."""
        return widths, self.modalities * self.hidden_dim

    def fuse(self, inputs: list[Any]) -> Tensor:
        return self.output(self.weigh(inputs, inputs[-1]))

    def weigh(self, inputs: list[Tensor], side: Tensor) -> Tensor:
        """Map [..., width] for each modality to x_F [..., M * hidden_dim]."""
        u = torch.stack([W(inputs[m]) for m, W in enumerate(self.projections)], -2)
        return (self.distribution(side)[..., None] * self.phi(u)).flatten(-2)

    def distribution(self, side: Tensor) -> Tensor:
        """Map the side information [..., width] to the weights d [..., M]."""
        return self.gate(side).softmax(-1)

    def readings(self, inputs: Sequence[Input]) -> dict[str, Tensor]:
        return {"weight": self.distribution(as_vector(self.prepare(inputs)[-1]))}


class EarlyLabelDistributionFusion(LabelDistributionFusion):
    """MLDL for aligned streams. It forms x_F at every step, then reads it with one BiLSTM."""

    temporal = True

    def build_recurrence(self, widths: list[int]) -> tuple[list[int], int]:
        self.lstm = AttentiveBiLSTM(self.modalities * self.hidden_dim, self.hidden_dim)
        return widths, 2 * self.hidden_dim

    def fuse(self, inputs: list[Input]) -> Tensor:
        streams, mask = _aligned(inputs)
        return self.output(self.lstm(Padded(self.weigh(streams, streams[-1]), mask)))

    def readings(self, inputs: Sequence[Input]) -> dict[str, Tensor]:
        streams, mask = _aligned(self.prepare(inputs))
        return {"weight": as_vector(Padded(self.distribution(streams[-1]), mask))}


class LateLabelDistributionFusion(LabelDistributionFusion):
    """MLDL for unaligned streams. It reads each with its own BiLSTM, then weighs the results."""

    temporal = True

    def build_recurrence(self, widths: list[int]) -> tuple[list[int], int]:
        self.lstms = nn.ModuleList(AttentiveBiLSTM(width, self.hidden_dim) for width in widths)
        return super().build_recurrence([2 * self.hidden_dim] * self.modalities)

    def fuse(self, inputs: list[Input]) -> Tensor:
        pooled = [lstm(as_sequence(inputs[m])) for m, lstm in enumerate(self.lstms)]
        return self.output(self.weigh(pooled, as_vector(inputs[-1])))


class AttentiveBiLSTM(nn.Module):
    """A BiLSTM with attention over time, from [B, T, width] to [B, 2 * hidden_dim].

    Each direction reads the real steps first, so padding cannot affect them. Packing would do the
    same, but needs the lengths on the CPU. A sequence without real steps gives zeros.
    """

    def __init__(self, width: int, hidden_dim: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(width, hidden_dim, batch_first=True)
        self.backwards = nn.LSTM(width, hidden_dim, batch_first=True)
        self.score = nn.Linear(2 * hidden_dim, 1, bias=False)

    def forward(self, sequence: Padded) -> Tensor:
        values, mask = sequence.zeroed(), sequence.mask
        length = mask.shape[1]
        steps = torch.arange(length, device=mask.device)
        forwards = _run_in_order(self.forwards, values, torch.where(mask, steps, length))
        backwards = _run_in_order(self.backwards, values, torch.where(mask, -steps, length))
        states = torch.cat([forwards, backwards], 2)
        scores = self.score(states).squeeze(2)
        attention = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(1) * mask
        return (attention[:, None] @ states).squeeze(1)


def _run_in_order(lstm: nn.LSTM, values: Tensor, sort_keys: Tensor) -> Tensor:
    """Return the state at each step, when steps are read in the order of `sort_keys` [B, T]."""
    order = sort_keys.argsort(1)[..., None]
    states, _ = lstm(values.gather(1, order.expand_as(values)))
    return states.gather(1, order.argsort(1).expand_as(states))


def _aligned(inputs: list[Input]) -> tuple[list[Tensor], Tensor]:
    """Return each input as [B, T, d], and the mask [B, T] of the steps that any sequence has.

    A vector is repeated at every step, and a sequence is zero at the steps that it lacks.
    """
    masks = [x.mask for x in inputs if isinstance(x, Padded)] or [as_sequence(inputs[0]).mask]
    steps = max(mask.shape[1] for mask in masks)
    streams = [
        F.pad(x.zeroed(), (0, 0, 0, steps - x.mask.shape[1]))
        if isinstance(x, Padded)
        else x[:, None].expand(-1, steps, -1)
        for x in inputs
    ]
    return streams, reduce(torch.logical_or, (F.pad(m, (0, steps - m.shape[1])) for m in masks))
