"""Text tokens and image regions, each to the encoder's width."""

import torch
from torch import Tensor, nn

from uniter.model.config import UniterConfig
from uniter.model.layers import Dropout, LayerNorm, SmallEmbedding


class TextEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.position_embeddings = SmallEmbedding(config.max_position_embeddings, width)
        self.token_type_embeddings = SmallEmbedding(config.type_vocab_size, width)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, input_ids: Tensor, position_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        """[text] each -> [text, H]."""
        words = self.word_embeddings(input_ids)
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
        """[regions, feature_size], [regions, 4], [regions], [regions, H] -> [regions, H]."""
        # Masking after the projection spares the gradient with respect to every feature.
        mask = self.img_linear(self.mask_embedding(masked.new_ones(1, dtype=torch.long)))
        content = torch.where(masked[:, None], mask, self.img_linear(features.to(types.dtype)))
        location = self.pos_linear(_location_features(boxes).to(types.dtype))
        embeddings = self.img_layer_norm(content) + self.pos_layer_norm(location) + types
        return self.dropout(self.LayerNorm(embeddings))


def _location_features(boxes: Tensor) -> Tensor:
    """x1, y1, x2, y2 -> x1, y1, x2, y2, w, h, w·h."""
    size = boxes[:, 2:] - boxes[:, :2]
    return torch.cat([boxes, size, size[:, :1] * size[:, 1:]], dim=1)
