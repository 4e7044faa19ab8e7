"""The UNITER encoder: one transformer over text and image regions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.utils import ModelOutput, can_return_tuple

from uniter.batch import PackedBatch
from uniter.model.config import UniterConfig
from uniter.model.embeddings import RegionEmbeddings, TextEmbeddings
from uniter.model.encoder import Encoder
from uniter.model.loading import UniterPreTrainedModel
from uniter.model.padding import PaddedInputs


@dataclass
class UniterOutput(ModelOutput):
    """States [B, L, H] and [B, N, H], zero at padding, and the pooled CLS state [B, H]."""

    text_states: Tensor | None = None
    region_states: Tensor | None = None
    pooler_output: Tensor | None = None


class Pooler(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, cls_states: Tensor) -> Tensor:
        return self.dense(cls_states).tanh()


class UniterModel(UniterPreTrainedModel):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.embeddings = TextEmbeddings(config)
        self.img_embeddings = RegionEmbeddings(config)
        self.encoder = Encoder(config)
        self.pooler = Pooler(config)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        region_features: Tensor | None = None,
        region_boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        region_type_ids: Tensor | None = None,
        masked_regions: Tensor | None = None,
    ) -> UniterOutput:
        """Encode padded text and regions together, or either alone.

        Args:
            input_ids: [B, L], with CLS and SEP.
            attention_mask, region_mask: [B, L] and [B, N], 0 at padding. Default: no padding.
            region_features: [B, N, feature_size].
            region_boxes: [B, N, 4], as x1, y1, x2, y2 divided by the image's width and height.
            token_type_ids, region_type_ids: [B, L] and [B, N]. Default: 0 and 1.
            masked_regions: [B, N], true for regions whose features the model must not see.
        """
        inputs = PaddedInputs.pack(
            self.config,
            input_ids,
            attention_mask,
            region_features,
            region_boxes,
            region_mask,
            token_type_ids,
            region_type_ids,
            masked_regions,
        )
        return self.unpack(self.encode(inputs.batch), inputs)

    def encode(self, batch: PackedBatch, rows: Tensor | None = None) -> Tensor:
        """The final states [tokens, H] of a packed batch; only those of `rows`, if given."""
        return self.encoder(self.embed(batch), batch.layout, rows)

    def embed(self, batch: PackedBatch) -> Tensor:
        """The encoder's input [tokens, H]."""
        embeddings = torch.cat([self.embed_text(batch), self.embed_regions(batch)])
        return embeddings.index_select(0, batch.layout.source)

    def embed_text(self, batch: PackedBatch) -> Tensor:
        return self.embeddings(batch.input_ids, batch.layout.position_ids, batch.token_type_ids)

    def embed_regions(self, batch: PackedBatch) -> Tensor:
        types = self.embeddings.token_type_embeddings(batch.region_type_ids)
        features, boxes = batch.region_features, batch.region_boxes
        return self.img_embeddings(features, boxes, batch.masked_regions, types)

    def unpack(self, states: Tensor, inputs: PaddedInputs) -> UniterOutput:
        pooled = self.pooler(states[inputs.batch.layout.starts])
        return UniterOutput(inputs.text.unpack(states), inputs.regions.unpack(states), pooled)

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.embeddings.register_module("word_embeddings", value)


AutoModel.register(UniterConfig, UniterModel)
