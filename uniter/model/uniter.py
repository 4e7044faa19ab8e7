"""The UNITER model: embeddings of text and of image regions, and one transformer over both."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.utils import ModelOutput, can_return_tuple

from uniter.batch import PackedBatch
from uniter.model.config import UniterConfig
from uniter.model.encoder import Encoder
from uniter.model.layers import Dropout, LayerNorm, SmallEmbedding
from uniter.model.loading import UniterPreTrainedModel
from uniter.model.padding import PaddedInputs


class TextEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.position_embeddings = SmallEmbedding(config.max_position_embeddings, width)
        self.token_type_embeddings = SmallEmbedding(config.type_vocab_size, width)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, words: Tensor, position_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        """Map word embeddings [text, H] and two tensors of ids [text] to embeddings [text, H]."""
        positions = self.position_embeddings(position_ids)
        types = self.token_type_embeddings(token_type_ids)
        return self.dropout(self.LayerNorm(words + positions + types))


class RegionEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.img_linear = nn.Linear(config.feature_size, config.hidden_size)
        self.img_layer_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.pos_linear = nn.Linear(7, config.hidden_size)
        self.pos_layer_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        # Row 1 stands in for a masked feature. Row 0 is never read: checkpoints have two rows.
        self.mask_embedding = nn.Embedding(2, config.feature_size, padding_idx=0)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, features: Tensor, boxes: Tensor, masked: Tensor, types: Tensor) -> Tensor:
        """Return the embeddings [regions, H].

        Args:
            features, boxes: [regions, feature_size] and [regions, 4].
            masked: [regions], true where the feature is hidden from the model.
            types: [regions, H], the embeddings of the token types.
        """
        # Masking after the projection spares the gradient with respect to every feature.
        mask = self.img_linear(self.mask_embedding(masked.new_ones(1, dtype=torch.long)))
        content = torch.where(masked[:, None], mask, self.img_linear(features.to(types.dtype)))
        location = self.pos_linear(_location_features(boxes).to(types.dtype))
        embeddings = self.img_layer_norm(content) + self.pos_layer_norm(location) + types
        return self.dropout(self.LayerNorm(embeddings))


def _location_features(boxes: Tensor) -> Tensor:
    """Extend each box x1, y1, x2, y2 with its width, height and area."""
    size = boxes[:, 2:] - boxes[:, :2]
    return torch.cat([boxes, size, size[:, :1] * size[:, 1:]], dim=1)


@dataclass
class UniterOutput(ModelOutput):
    """The encoder's states. All are zero at padding.

    Attributes:
        text_states, region_states: [B, L, H] and [B, N, H].
        pooler_output: [B, H], the pooled CLS state.
        last_hidden_state: [B, L + N, H], the text's states and then the regions'.
        hidden_states: on request, [B, L + N, H] for the embeddings and after each layer.
        attentions: on request, [B, heads, L + N, L + N] for each layer, a query in each row.
    """

    text_states: Tensor | None = None
    region_states: Tensor | None = None
    pooler_output: Tensor | None = None
    last_hidden_state: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class Pooler(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, cls_states: Tensor) -> Tensor:
        return self.dense(cls_states).tanh()


class UniterModel(UniterPreTrainedModel):
    """The encoder without a head. `forward` takes padded tensors, and `encode` a packed batch."""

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
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> UniterOutput:
        """Encode padded text and regions together, or either alone.

        Args:
            input_ids: [B, L], with CLS and SEP.
            attention_mask, region_mask: [B, L] and [B, N], 0 at padding. Default: no padding.
            region_features: [B, N, feature_size].
            region_boxes: [B, N, 4], as x1, y1, x2, y2 divided by the image's width and height.
            token_type_ids, region_type_ids: [B, L] and [B, N]. Default: 0 and 1.
            masked_regions: [B, N], true for regions whose features the model must not see.
            inputs_embeds: [B, L, H], word embeddings in place of `input_ids`.
            output_attentions, output_hidden_states: by default, as the config says.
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
            inputs_embeds,
            output_attentions,
            output_hidden_states,
        )
        return self.unpack(self.encode(inputs.batch), inputs)

    def encode(self, batch: PackedBatch, rows: Tensor | None = None) -> Tensor:
        """Return the final states [tokens, H] of a packed batch, or only those of `rows`."""
        return self.encoder(self.embed(batch), batch.layout, rows)

    def embed(self, batch: PackedBatch) -> Tensor:
        """Return the transformer's input [tokens, H]."""
        embeddings = torch.cat([self.embed_text(batch), self.embed_regions(batch)])
        return embeddings.index_select(0, batch.layout.source)

    def embed_text(self, batch: PackedBatch) -> Tensor:
        if (words := batch.inputs_embeds) is None:
            words = self.embeddings.word_embeddings(batch.input_ids)
        return self.embeddings(words, batch.layout.position_ids, batch.token_type_ids)

    def embed_regions(self, batch: PackedBatch) -> Tensor:
        types = self.embeddings.token_type_embeddings(batch.region_type_ids)
        features, boxes = batch.region_features, batch.region_boxes
        return self.img_embeddings(features, boxes, batch.masked_regions, types)

    def unpack(self, states: Tensor, inputs: PaddedInputs) -> UniterOutput:
        pooled = self.pooler(states[inputs.batch.layout.starts])
        text, regions = inputs.text.unpack(states), inputs.regions.unpack(states)
        joint = torch.cat([text, regions], dim=1)
        return UniterOutput(text, regions, pooled, joint, **inputs.layer_outputs())

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.embeddings.register_module("word_embeddings", value)


AutoModel.register(UniterConfig, UniterModel)
