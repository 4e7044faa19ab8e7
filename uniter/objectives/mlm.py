"""Masked language modelling: recover masked wordpieces from the other words and the image."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.bert.modeling_bert import BertPredictionHeadTransform

from uniter.batch import Layout, ranges
from uniter.data.corpus import Text
from uniter.data.packing import GlobalBatch
from uniter.data.sequences import Sequences
from uniter.data.tokens import TextEncoder
from uniter.model.config import UniterConfig
from uniter.model.layers import LayerNorm
from uniter.objectives.base import Objective

MASK_PROBABILITY = 0.15


class MaskedLanguageModelling(Objective):
    head = "cls"
    is_scored_with_wrong_images = True  # the gap in accuracy is what the image contributes

    def build_head(self, config: UniterConfig) -> nn.Module:
        return nn.ModuleDict({"predictions": MlmHead(config)})

    def make_targets(
        self, sequences: Sequences, text: Text, is_match: np.ndarray, rng: np.random.Generator
    ) -> GlobalBatch:
        corrupted, chosen = mask_words(text, sequences.corpus.encoder, rng)
        masked, (text_rows, _) = replace(sequences, input_ids=corrupted), sequences.rows
        return GlobalBatch.per_token(masked, text_rows[chosen], text.input_ids[chosen])

    def predict(self, model: Any, states: Tensor, layout: Layout) -> Tensor:
        return model.cls["predictions"](states)


def mask_words(
    text: Text, encoder: TextEncoder, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the corrupted ids, and the mask of the chosen places.

    A chosen word becomes MASK (80%), a random word (10%) or stays. If chance picks none in a
    segment, its first word becomes MASK.
    """
    words = ranges(text.word_starts, text.word_counts)
    chosen = np.zeros(len(text.input_ids), bool)
    chosen[words] = rng.random(len(words)) < MASK_PROBABILITY
    draws = rng.random(len(chosen))
    forced = text.word_starts[~np.logical_or.reduceat(chosen, text.word_starts)]
    chosen[forced], draws[forced] = True, 0

    corrupted = text.input_ids.copy()
    corrupted[chosen & (draws < 0.8)] = encoder.mask
    swapped = chosen & (draws >= 0.9)
    corrupted[swapped] = rng.choice(encoder.words, swapped.sum())
    return corrupted, chosen


class MlmHead(nn.Module):
    """BERT's head. The model ties `decoder.weight` to the word embeddings."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.transform = BertPredictionHeadTransform(config)
        self.transform.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, states: Tensor) -> Tensor:
        """Map states [K, H] to logits [K, vocab_size]."""
        return self.decoder(self.transform(states)) + self.bias
