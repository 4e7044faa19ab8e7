"""Deciding whether a sentence is true of a pair of images (NLVR2), or of one image (SNLI-VE)."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, Final, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.batch import Layout
from uniter.data.dataset import Dataset, RequiredColumns
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.layers import Dropout
from uniter.tasks.classification import Classification
from uniter.tasks.finetuning.labels import label_fields
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.predictions import write_csv
from uniter.tasks.task import TaskSettings
from uniter.tasks.vqa import UniterForVisualQuestionAnswering

SNLI_VE_LABELS = ("contradiction", "entailment", "neutral")
NLVR2_LABELS = ("False", "True")
DEFAULT_VARIANT: Final = "pair-attn"
IMAGE_TYPES = np.array([1, 2])  # left, right


class Nlvr2Settings(TaskSettings):
    variant: Literal["triplet", "pair", "pair-attn"] = DEFAULT_VARIANT


class CrossAttention(nn.Module):
    """Attention from one image of the pair to the other."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.heads, self.dropout = config.num_attention_heads, config.attention_probs_dropout_prob
        self.in_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out_proj = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, states: Tensor, other: Tensor, other_is_real: Tensor) -> Tensor:
        """Map two sides [B, L, H], and the mask [B, L] of the other, to [B, L, H]."""
        both = self.in_proj(torch.stack([states, other])).unflatten(-1, (3, self.heads, -1))
        (query, _, _), (_, key, value) = both.permute(0, 3, 1, 4, 2, 5)
        context = F.scaled_dot_product_attention(
            query, key, value, other_is_real[:, None, None], self.dropout * self.training
        )
        return self.out_proj(context.transpose(1, 2).flatten(2))


class AttentionPool(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(config.hidden_size, 1), nn.ReLU())
        self.dropout = Dropout(config.attention_probs_dropout_prob)

    def forward(self, states: Tensor, is_real: Tensor) -> Tensor:
        """Pool states [B, L, H], whose mask is [B, L], into [B, H]."""
        weights = self.fc(states).masked_fill(~is_real[..., None], -torch.inf).softmax(1)
        return (self.dropout(weights) * states).sum(1)


class UniterForNlvr2(UniterForTask):
    """The encoder with NLVR2's head. Logits are [examples, 2], and labels [examples] 1 for true.

    Left regions have type 1 and right ones type 2, so calls must give `region_type_ids`. Under
    `config.task["variant"]` "triplet", an example is one row with both images' regions. Under
    "pair" and "pair-attn" it is two rows, left then right.
    """

    head_modules = ("nlvr2_output", "attn1", "attn2", "fc", "attn_pool")
    modalities = ("text", "left", "right")

    def __init__(self, config: UniterConfig) -> None:
        self.variant = (config.task or {}).get("variant", DEFAULT_VARIANT)
        if config.fusion and self.variant == "triplet":
            raise UniterError("A fusion reads each image on its own. Set task.variant=pair.")
        super().__init__(config)

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = super().adapt(checkpoint).with_fields(**label_fields(NLVR2_LABELS))
        return checkpoint.with_token_types(3, like=1)

    @classmethod
    def original_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        weight = checkpoint.tensors.get("nlvr2_output.weight", torch.empty(0))
        plain = "triplet" if weight.shape[-1] == checkpoint.config.hidden_size else "pair"
        return {"task": {"variant": "pair-attn" if checkpoint.has("attn1") else plain}}

    def build_head(self, config: UniterConfig) -> None:
        width = config.hidden_size
        self.nlvr2_output = nn.Linear(width if self.variant == "triplet" else 2 * width, 2)
        if self.variant == "pair-attn":
            self.attn1, self.attn2 = CrossAttention(config), CrossAttention(config)
            dropout = Dropout(config.hidden_dropout_prob)
            self.fc = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), dropout)
            self.attn_pool = AttentionPool(config)

    def check_region_types(self, region_type_ids: Tensor | None) -> None:
        if region_type_ids is None:
            raise UniterError("Give region_type_ids: 1 for the left image, and 2 for the right.")
        if self.variant != "triplet" and region_type_ids.shape[0] % 2:
            raise UniterError("Give two rows for each example: its left image, then its right.")

    def head(self, pooled: Tensor) -> Tensor:
        return self.nlvr2_output(pooled.reshape(-1, self.nlvr2_output.in_features))

    def pool(self, states: Tensor, layout: Layout) -> list[Tensor]:
        text, regions = super().pool(states, layout)
        return [(text[0::2] + text[1::2]) / 2, regions[0::2], regions[1::2]]

    def read(self, states: Tensor, layout: Layout) -> Tensor:
        if self.variant != "pair-attn":
            return super().read(states, layout)
        states, is_real = layout.sequences(self.uniter.encoder(states, layout))
        is_real[:, 0] = True  # a softmax over one of the pack's empty slots would be NaN
        left, right = states[0::2], states[1::2]
        attended = self.attn1(left, right, is_real[1::2]), self.attn2(right, left, is_real[0::2])
        merged = self.fc(torch.cat([torch.stack(attended, 1).flatten(0, 1), states], dim=2))
        return self.head(self.attn_pool(merged, is_real))

    def summarise(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)


class Nlvr2(Classification):
    Settings = Nlvr2Settings
    model_class = UniterForNlvr2
    title = "reasoning about two images"
    example_call = '("left.jpg", "right.jpg"), "There are two dogs."'
    required = RequiredColumns(images=2)
    metrics = {"accuracy": 1, "consistency": 1}
    needs_encoder = True
    structure = ("variant",)

    @classmethod
    def find_labels(cls, settings: Any, data: Dataset, rows: np.ndarray) -> list[str]:
        return list(NLVR2_LABELS)

    def sequences(self, examples: np.ndarray) -> Sequences:
        corpus, images = self.corpus, self.corpus.images[examples]
        if self.settings.variant == "triplet":
            return Sequences.of(corpus, corpus.text(examples), images, IMAGE_TYPES)
        types = np.tile(IMAGE_TYPES, len(examples))[:, None]
        text = corpus.text(examples.repeat(2))
        return Sequences.of(corpus, text, images.reshape(-1, 1), types)

    def longest(self) -> tuple[int, int]:
        text, both = super().longest()
        one = int(self.corpus.store.counts[self.corpus.images].max())
        return text, both if self.settings.variant == "triplet" else one

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """Return accuracy, and consistency: the share of sentences with all their pairs right."""
        columns = (self.values(name, examples) for name in ("id", "text", "label"))
        predictions, groups = self.predicted(outputs), defaultdict(list)
        for predicted, identifier, text, label in zip(predictions, *columns, strict=True):
            fields = identifier.split("-")  # officially: split, set, pair, sentence
            sentence = (*fields[:2], fields[3]) if len(fields) == 4 else text
            groups[sentence].append(label == predicted)
        return {
            "accuracy": fmean(right for group in groups.values() for right in group),
            "consistency": fmean(map(all, groups.values())),
        }

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        rows = zip(self.values("id", examples), self.predicted(outputs), strict=True)
        return write_csv(folder / "submission.csv", rows)


class UniterForVisualEntailment(UniterForVisualQuestionAnswering):
    """VQA's head and binary loss, as in the original. Logits are [B, 3], and labels [B]."""

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.with_fields(**label_fields(SNLI_VE_LABELS))

    def summarise(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


class SnliVe(Classification):
    model_class = UniterForVisualEntailment
    title = "visual entailment"

    @classmethod
    def find_labels(cls, settings: Any, data: Dataset, rows: np.ndarray) -> list[str]:
        return list(SNLI_VE_LABELS)
