"""A sequence to a vector, by a BiLSTM and attention over time."""

import torch
from torch import Tensor, nn

from uniter.fusion.inputs import Padded


class AttentiveBiLSTM(nn.Module):
    """[B, T, width] -> [B, 2 * hidden_dim]. A sequence without real steps gives zeros.

    Each direction reads the real steps first and the padding last, where it cannot reach them.
    Packing would do the same, but needs the lengths on the CPU.
    """

    def __init__(self, width: int, hidden_dim: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(width, hidden_dim, batch_first=True)
        self.backwards = nn.LSTM(width, hidden_dim, batch_first=True)
        self.score = nn.Linear(2 * hidden_dim, 1, bias=False)

    def forward(self, sequence: Padded) -> Tensor:
        values, mask = sequence.zeroed(), sequence.mask
        steps = torch.arange(mask.shape[1], device=mask.device)
        states = torch.cat(
            [
                _read(self.forwards, values, torch.where(mask, steps, len(steps))),
                _read(self.backwards, values, torch.where(mask, -steps, len(steps))),
            ],
            2,
        )
        scores = self.score(states).squeeze(2)
        attention = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(1) * mask
        return (attention[:, None] @ states).squeeze(1)


def _read(lstm: nn.LSTM, values: Tensor, turns: Tensor) -> Tensor:
    """The state at each step, when the steps are read in the order of their `turns` [B, T]."""
    order = turns.argsort(1)[..., None]
    states, _ = lstm(values.take_along_dim(order, 1))
    return states.take_along_dim(order.argsort(1), 1)
