"""Masked region classification: recover the detector's class (MRC) or distribution (MRC-KL)."""

import torch.nn.functional as F
from torch import Tensor, nn

from uniter.model.config import UniterConfig
from uniter.model.layers import mlp


class MrcHead(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.net = mlp(config, config.hidden_size, config.num_region_classes)

    def forward(self, states: Tensor) -> Tensor:
        """[K, H] -> logits [K, num_region_classes]."""
        return self.net(states)


def hard_loss(logits: Tensor, soft_labels: Tensor) -> Tensor:
    """[K, classes] each -> [K], the cross-entropy with the best class that is not background."""
    return F.cross_entropy(logits, _best_object(soft_labels), reduction="none")


def kl_loss(logits: Tensor, soft_labels: Tensor) -> Tensor:
    """[K, classes] each -> [K], KL(detector ‖ model) divided by the number of classes.

    That division is the original's, and the paper's mix of tasks was tuned with it.
    """
    return F.kl_div(logits.log_softmax(1), soft_labels.to(logits.dtype), reduction="none").mean(1)


def correct(logits: Tensor, soft_labels: Tensor) -> Tensor:
    return _best_object(logits) == _best_object(soft_labels)


def _best_object(scores: Tensor) -> Tensor:
    return scores[:, 1:].argmax(1) + 1
