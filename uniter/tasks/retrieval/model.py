"""The ranking head, the optional contrastive one, and scoring from embeddings made once."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.batch import PackedBatch
from uniter.data.packing import Pack
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.layers import Float32Linear
from uniter.model.padding import PaddedInputs
from uniter.objectives import itc
from uniter.ops.dropout import dropout
from uniter.tasks.finetuning.model import Embedded, TaskOutput, UniterForTask

MARGIN = 0.2


class UniterForImageTextRetrieval(UniterForTask):
    """Logits are [B, 1]. A pretrained model's are its ITM match logits, for zero-shot use.

    A contrastive model also embeds texts and images apart. Its logit is the similarity of the two
    embeddings, plus the joint head's correction to it.

    Labels are [groups, B / groups]: 1 for the one true pair of each group of rows, else 0.
    """

    head_modules = ("rank_output", "itc_output")
    outputs, link = 1, "identity"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.is_contrastive = bool(self.settings.get("contrastive"))
        if self.is_contrastive:
            self.itc_output = itc.ItcHead(config)
            self.post_init()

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
        if self.is_contrastive:
            # Negatives are drawn by similarity, so a softmax learns just what that lacks.
            return F.cross_entropy(logits.view(labels.shape), labels.float(), reduction="none")
        scores = logits.view(labels.shape).sigmoid()
        true = (scores * labels).sum(1, keepdim=True)
        return ((MARGIN + scores - true).relu() * (labels == 0)).sum(1) / (labels.shape[1] - 1)

    def task_output(self, embedded: Embedded, labels: Tensor | None) -> TaskOutput:
        output: Any = super().task_output(embedded, labels)
        if self.is_contrastive:
            text, image = self._encode_apart(embedded).split(1, dim=1)
            output.logits = output.logits + itc.similarities(text, image)[:, 0]
        return output

    def match_logits(self, **inputs: Any) -> Tensor:
        """Return [B], the logits by which a search ranks these pairs."""
        return self(**inputs).logits[:, 0]

    def get_embeddings(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Unit vectors [B, 256] for the texts and for the images of `UniterModel.forward`'s inputs.

        Neither sees the other, so either may be left out; its vectors then mean nothing.
        """
        if not self.is_contrastive:
            raise UniterError(
                f"{self.name_or_path} cannot embed texts and images apart. "
                "Finetune it for retrieval with task.contrastive=true."
            )
        batch = PaddedInputs.pack(self.config, *args, **kwargs).batch
        embeddings = self._encode_apart(self.embed(batch))
        return embeddings[:, 0], embeddings[:, 1]

    def embed(self, batch: PackedBatch) -> Embedded:
        if self.training and (probability := self.settings.get("feature_dropout")):
            features = dropout(batch.region_features.to(self.dtype), probability)
            batch = replace(batch, region_features=features)
        return super().embed(batch)

    def pack_losses(self, pack: Pack) -> dict[str, Tensor]:
        """An "itc" target is a group of examples, and its labels are their images' ids."""
        if not (groups := pack.targets.get("itc")):
            return super().pack_losses(pack)
        embeddings = self._encode_apart(self.embed(pack.batch)).unflatten(0, groups.labels.shape)
        return {"itc": (itc.loss(embeddings, groups.labels).sum(1) * groups.real).sum()}

    def pack_outputs(self, pack: Pack) -> dict[str, Tensor]:
        if not (targets := pack.targets.get("itc")):
            return super().pack_outputs(pack)
        embeddings = self._encode_apart(self.embed(pack.batch))
        return {"example": targets.labels[targets.real], "output": embeddings[targets.real]}

    def _encode_apart(self, embedded: Embedded) -> Tensor:
        """[sequences, 2, itc.WIDTH]"""
        layout = embedded.layout
        states = self.uniter.encoder(embedded.states, replace(layout, segments=layout.apart))
        return self.itc_output(*self.pool(states, layout))

    def embed_text(self, batch: PackedBatch) -> Embedded:
        return Embedded(self.uniter.embed_text(batch), batch.layout, batch.vectors)

    def embed_regions(self, batch: PackedBatch) -> Tensor:
        return self.uniter.embed_regions(batch)

    def score_embedded(self, captions: Embedded, regions: Tensor) -> Tensor:
        """[sequences]: the logits of many captions, whose states lie end to end, with one image."""
        assert captions.states is not None
        states = torch.cat([captions.states, regions]).index_select(0, captions.layout.source)
        return self.logits(replace(captions, states=states))[:, 0]
