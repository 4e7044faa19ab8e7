"""What retrieval models and pretrained ones say about one pair of image and text."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter.objectives import itc
from uniter.tasks.finetuning.predictions import Prediction, ranked
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.pretraining.model import NOT_MASKED


class Match(DownstreamTask):
    """A score from 0 to 1 that ranks pairs. Unlike retrieval's training, it needs no negatives."""

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        logits = model(**inputs).logits[:, 0]
        # A contrastive logit is on the scale of a cosine over its temperature.
        scores = (
            (logits * itc.TEMPERATURE + 1).div(2).clamp(0, 1)
            if model.is_contrastive
            else logits.sigmoid()
        )
        return [[{"score": score}] for score in scores.tolist()]


class MatchOrFill(DownstreamTask):
    """ITM's probability of a match; or, for a text with masks, the likeliest words for each."""

    keeps_masks = True

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        ids = inputs["input_ids"]
        is_mask = ids == self.corpus.data.vocabulary.mask
        logits = model(**inputs, labels=torch.where(is_mask, ids, NOT_MASKED)).logits
        matches = logits["itm"].softmax(1)[:, 1].tolist()
        masks = logits["mlm"].split(is_mask.sum(1).tolist())
        return [
            self._words(own, top) if len(own) else [{"score": match}]
            for own, match in zip(masks, matches, strict=True)
        ]

    def _words(self, logits: Tensor, top: int) -> Prediction:
        """[masks, vocabulary] -> `top` words for the first mask, then for the second, and so on."""
        data: Any = self.corpus.data
        known = logits[:, : len(data.tokenizer)].softmax(1)
        return [
            {"mask": mask, "word": data.tokenizer.convert_ids_to_tokens(word), "score": score}
            for mask, best in enumerate(ranked(known, top))
            for word, score in best
        ]
