"""Image-text matching: does the caption belong to the image? Class 1 is a match."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from uniter.batch import Layout
from uniter.data.corpus import Text
from uniter.data.packing import GlobalBatch
from uniter.data.sequences import Sequences
from uniter.model.config import UniterConfig
from uniter.objectives.base import Objective


class ImageTextMatching(Objective):
    head, mismatch = "itm_output", 0.5

    def build_head(self, config: UniterConfig) -> nn.Module:
        return nn.Linear(config.hidden_size, 2)

    def make_targets(
        self, sequences: Sequences, text: Text, is_match: np.ndarray, rng: np.random.Generator
    ) -> GlobalBatch:
        return GlobalBatch.per_example(sequences, is_match.astype(np.int64))

    def predict(self, model: Any, states: Tensor, layout: Layout) -> Tensor:
        return model.itm_output(model.uniter.pooler(states))
