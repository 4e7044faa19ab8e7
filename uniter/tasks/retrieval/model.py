"""The ranking head, and the pieces that let all pairs be scored from embeddings made once."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from uniter.batch import PackedBatch
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.layers import Float32Linear
from uniter.tasks.finetuning.model import Embedded, UniterForTask

MARGIN = 0.2


class UniterForImageTextRetrieval(UniterForTask):
    """Logits are [B, 1]. A pretrained model's are its ITM match logits, for zero-shot use.

    Labels are [groups, B / groups]: 1 for the one true pair of each group of rows, else 0.
    """

    head_modules = ("rank_output",)
    outputs, link = 1, "identity"

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.has("rank_output"):
            return checkpoint
        match = {
            name.replace("itm_output", "rank_output"): tensor[1:].clone()
            for name, tensor in checkpoint.tensors.items()
            if name.startswith("itm_output.")
        }
        return replace(checkpoint, tensors=checkpoint.without("itm_output").tensors | match)

    def build_head(self, config: UniterConfig) -> None:
        self.rank_output: nn.Linear = Float32Linear(config.hidden_size, 1)

    def head(self, pooled: Tensor) -> Tensor:
        return self.rank_output(pooled)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim != 2 or labels.numel() != len(logits):
            raise UniterError(f"labels must be [groups, rows of each], for {len(logits)} rows.")
        scores = logits.view(labels.shape).sigmoid()
        true = (scores * labels).sum(1, keepdim=True)
        return ((MARGIN + scores - true).relu() * (labels == 0)).sum(1) / (labels.shape[1] - 1)

    def embed_text(self, batch: PackedBatch) -> Embedded:
        return Embedded(self.uniter.embed_text(batch), batch.layout, batch.vectors)

    def embed_regions(self, batch: PackedBatch) -> Tensor:
        return self.uniter.embed_regions(batch)

    def score_embedded(self, captions: Embedded, regions: Tensor) -> Tensor:
        """[sequences]: the logits of many captions, whose states lie end to end, with one image."""
        assert captions.states is not None
        states = torch.cat([captions.states, regions]).index_select(0, captions.layout.source)
        return self.logits(replace(captions, states=states))[:, 0]
