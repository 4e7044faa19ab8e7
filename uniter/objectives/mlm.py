"""Masked language modelling: recover masked wordpieces from the other words and the image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.bert.modeling_bert import BertPredictionHeadTransform

from uniter.model.config import UniterConfig
from uniter.model.layers import LayerNorm


class MlmHead(nn.Module):
    """BERT's head. The model ties `decoder.weight` to the word embeddings."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.transform = BertPredictionHeadTransform(config)
        self.transform.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, states: Tensor) -> Tensor:
        """[K, H] -> logits [K, vocab_size]."""
        return self.decoder(self.transform(states)) + self.bias


def loss(logits: Tensor, token_ids: Tensor) -> Tensor:
    """[K, vocab_size], [K] -> [K]."""
    return F.cross_entropy(logits, token_ids, reduction="none")


def correct(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.argmax(1) == token_ids
