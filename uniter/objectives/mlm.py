"""Masked language modelling: recover masked wordpieces from the other words and the image."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.bert.modeling_bert import BertPredictionHeadTransform

from uniter.batch import Layout, ranges
from uniter.data.corpus import Corpus, Text
from uniter.data.packing import GlobalBatch, Targets
from uniter.data.sequences import Sequences
from uniter.data.tokens import TextEncoder
from uniter.model.config import UniterConfig
from uniter.model.layers import LayerNorm
from uniter.objectives.base import Masking, Objective

COUNTED_EXAMPLES = 100_000  # from which `WordSampler` takes the words' frequencies


class MaskedLanguageModelling(Objective):
    head, masks = "cls", "words"
    is_scored_with_wrong_images = True  # the gap in accuracy is what the image contributes

    def build_head(self, config: UniterConfig) -> nn.Module:
        return nn.ModuleDict({"predictions": MlmHead(config)})

    def make_targets(
        self, sequences: Sequences, text: Text, is_match: np.ndarray, rng: np.random.Generator
    ) -> GlobalBatch:
        corrupted, chosen = mask_words(text, sequences.corpus.encoder, self.masking, rng)
        masked, (text_rows, _) = replace(sequences, input_ids=corrupted), sequences.rows
        return GlobalBatch.per_token(masked, text_rows[chosen], text.input_ids[chosen])

    def predict(self, model: Any, states: Tensor, layout: Layout) -> Tensor:
        return model.cls["predictions"](states)

    def training_loss(self, model: Any, states: Tensor, targets: Targets, layout: Layout) -> Tensor:
        """Given a `WordSampler`'s draw, estimate the softmax's denominator from those words."""
        if not (sample := targets.shared):
            return super().training_loss(model, states, targets, layout)
        words, labels = sample["words"], targets.labels
        logits = model.cls["predictions"](states, labels, words).float()
        true, sampled = logits[:, :1], logits[:, 1:] - sample["log_chances"]
        wrong = sampled.masked_fill(words == labels[:, None], -torch.inf)
        return F.softplus((wrong - true).logsumexp(1))


class WordSampler:
    """Draws the words of a sampled softmax (Jean et al., 2015), common ones nearly always.

    This is priority sampling (Duffield et al., 2007): a draw has a fixed size and no repeats, and
    a sum over it, weighted by the inverse chances, is an unbiased estimate of the whole sum.
    """

    def __init__(self, corpus: Corpus, vocab_size: int, size: int) -> None:
        examples = np.arange(0, len(corpus), -(-len(corpus) // COUNTED_EXAMPLES))
        counts = np.bincount(corpus.text(examples).input_ids, minlength=vocab_size)
        # Words that never occur must be drawn now and then, or nothing would hold them down.
        self._weights, self._size = counts**0.75 + 0.3, size

    def draw(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        priorities = self._weights / (1 - rng.random(len(self._weights)))
        threshold = np.partition(priorities, -self._size - 1)[-self._size - 1]
        words = np.flatnonzero(priorities > threshold)
        chances = np.minimum(self._weights[words] / threshold, 1)
        return {"words": words, "log_chances": np.log(chances).astype(np.float32)}


def mask_words(
    text: Text, encoder: TextEncoder, masking: Masking, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the corrupted ids, and the mask of the chosen places.

    A chosen word becomes MASK (80%), a random word (10%) or stays. If chance picks none in a
    segment, its first word becomes MASK.
    """
    words = ranges(text.word_starts, text.word_counts)
    begins = np.ones(len(text.input_ids), bool)
    if masking.whole_words:
        begins[words] = ~encoder.continues_word[text.input_ids[words]]
        begins[text.word_starts] = True
    first_pieces = np.flatnonzero(begins)[begins.cumsum() - 1]

    chosen = np.zeros(len(begins), bool)
    chosen[words] = rng.random(len(words)) < masking.words
    draws = rng.random(len(chosen))
    forced = text.word_starts[~np.logical_or.reduceat(chosen & begins, text.word_starts)]
    chosen[forced], draws[forced] = True, 0
    chosen, draws = chosen[first_pieces], draws[first_pieces]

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
        self.decoder = Decoder(config.hidden_size, config.vocab_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(
        self, states: Tensor, labels: Tensor | None = None, words: Tensor | None = None
    ) -> Tensor:
        """Map states [K, H] to logits [K, vocab_size].

        Given `labels` [K] and `words` [S], return only [K, 1 + S]: each one's label, then those.
        """
        if labels is None or words is None:
            return self.decoder(self.transform(states)) + self.bias
        ids, sizes = torch.cat([labels, words]), [len(labels), len(words)]
        true, sampled = self.decoder(self.transform(states), ids)
        true_bias, sampled_bias = self.bias.float().index_select(0, ids).split(sizes)
        return torch.cat([(true + true_bias)[:, None], sampled + sampled_bias], 1)


class Decoder(nn.Linear):
    """The layer that scores words. Its rows are picked in here, where ZeRO-3 has gathered them."""

    def forward(self, states: Tensor, ids: Tensor | None = None) -> Any:
        """With `ids` [K + S], score one of the first K for each state [K], and the rest [K, S]."""
        if ids is None:
            return super().forward(states)
        true, sampled = F.embedding(ids, self.weight).tensor_split([len(states)])
        return (states * true).sum(1), states @ sampled.T
