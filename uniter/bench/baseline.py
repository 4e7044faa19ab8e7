"""The baseline: transformers' `BertEncoder` with SDPA, on padded batches."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertEncoder

from uniter.batch import Layout
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel

SHARED_FIELDS = [name for name in UniterConfig.__annotations__ if hasattr(BertConfig, name)]
BASELINES = {"transformers": False, "transformers-compiled": True}  # whether each is compiled


class PaddedEncoder(nn.Module):
    """Takes the place of our encoder, so that embeddings, heads and optimiser are the same code.

    It pads each batch only to its own longest sequence, with no gap between text and regions.
    """

    uses_kernels = is_compiled = False

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        fields = {name: getattr(config, name) for name in SHARED_FIELDS}
        self.bert = BertEncoder(BertConfig.from_dict(fields, attn_implementation="sdpa"))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=config.initializer_range)

    def forward(self, states: Tensor, layout: Layout, rows: Tensor | None = None) -> Tensor:
        steps = torch.arange(int(layout.segments.lengths.max()), device=states.device)
        real = steps < (layout.text_lengths + layout.region_counts)[:, None]
        places = (layout.starts[:, None] + steps) % len(states)
        padded = states.index_select(0, places.flatten()).unflatten(0, places.shape)
        padded = self.bert(padded, attention_mask=real[:, None, None]).last_hidden_state

        rows = torch.arange(len(states), device=states.device) if rows is None else rows
        sequence = torch.searchsorted(layout.starts, rows, right=True) - 1
        places = sequence * len(steps) + rows - layout.starts[sequence]
        return padded.flatten(0, 1).index_select(0, places)

    def compile_blocks(self) -> None:
        """On a GPU as one graph, for the fewest launches. A CPU gains nothing from that."""
        self.is_compiled = True
        on_gpu = next(self.parameters()).is_cuda
        for module in [self.bert] if on_gpu else self.bert.layer:
            module.compile()


def with_padded_encoder(model: UniterPreTrainedModel) -> Any:
    baseline: Any = copy.deepcopy(model)
    baseline.uniter.encoder = PaddedEncoder(model.config)
    return baseline
