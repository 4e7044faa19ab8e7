"""Visual entailment: does the image entail the sentence, contradict it, or neither?"""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from uniter.data.example_data import ExampleData
from uniter.model.checkpoint import Checkpoint
from uniter.tasks.classification import Classification
from uniter.tasks.finetuning.labels import label_fields
from uniter.tasks.vqa import UniterForVisualQuestionAnswering

LABELS = ("contradiction", "entailment", "neutral")


class UniterForVisualEntailment(UniterForVisualQuestionAnswering):
    """VQA's head and binary loss, as in the original. Logits are [B, 3], and labels [B]."""

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.with_fields(**label_fields(LABELS))

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().losses(logits, F.embedding(labels, logits.new_ones(len(LABELS)).diag()))

    def summarise(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


class SnliVe(Classification):
    model_class = UniterForVisualEntailment
    title = "visual entailment"

    @classmethod
    def find_labels(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> list[str]:
        return list(LABELS)
