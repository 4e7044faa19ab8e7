"""Pretraining as a task: what a pretrained model reads, how it is scored, and what it predicts."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.model.checkpoint import Checkpoint
from uniter.objectives import OBJECTIVES, PAPER_OBJECTIVES
from uniter.tasks import vcr
from uniter.tasks.finetuning.predictions import Prediction, ranked
from uniter.tasks.pretraining.model import NOT_MASKED, UniterForPreTraining
from uniter.tasks.pretraining.plan import Validation
from uniter.tasks.steps import Runner
from uniter.tasks.task import Result, Task, TaskSettings


class PretrainingSettings(TaskSettings):
    """`objectives` are those beyond the paper's. Scores' names start with `score_prefix`."""

    objectives: list[str] = []
    score_prefix: str = ""


class Pretraining(Task):
    Settings = PretrainingSettings
    model_class = UniterForPreTraining
    title = "image-text matching and masked words"
    example_call = '"photo.jpg", "A [MASK] on the grass."'
    pretrained_heads = ("itm_output", "cls.predictions")
    keeps_masks = ranks_pairs = True

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint

    @classmethod
    def as_captions(cls, corpus: Corpus) -> Corpus:
        """Return the corpus with one text for each example."""
        return corpus

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        """Score every objective that the model has a head for, and the store has labels for."""
        has_soft_labels = self.corpus.store.manifest.num_classes > 0
        names = [
            name
            for name, objective in OBJECTIVES.items()
            if name in (*PAPER_OBJECTIVES, *self.settings.objectives)
            and not objective.host
            and (has_soft_labels or not objective.needs_soft_labels)
        ]
        corpus = self.as_captions(self.corpus)
        validation = Validation(self.settings.score_prefix, corpus, names, self.sharding)
        return Result(validation.scores(runner))

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        """Give ITM's probability of a match or, for a text with masks, the words for each."""
        ids = inputs["input_ids"]
        is_mask = ids == self.corpus.encoder.mask
        logits = model(**inputs, labels=torch.where(is_mask, ids, NOT_MASKED)).logits
        matches = logits["itm"].softmax(1)[:, 1].tolist()
        per_example = logits["mlm"].split(is_mask.sum(1).tolist())
        return [
            self._words(masks, top) if len(masks) else [{"score": match}]
            for masks, match in zip(per_example, matches, strict=True)
        ]

    def _words(self, logits: Tensor, top: int) -> Prediction:
        """Rank [masks, vocabulary]: `top` words for the first mask, then the second, and so on."""
        tokenizer = self.corpus.encoder.tokenizer
        probabilities = logits[:, : len(tokenizer)].softmax(1)
        return [
            {"mask": mask, "word": tokenizer.convert_ids_to_tokens(word), "score": score}
            for mask, best in enumerate(ranked(probabilities, top))
            for word, score in best
        ]


class VcrPretraining(Pretraining):
    """The paper's second stage: each of VCR's questions, with its true answer and rationale."""

    required = vcr.Vcr.required

    @classmethod
    def extend_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> None:
        vcr.Vcr.extend_tokenizer(tokenizer)

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        return vcr.make_room(checkpoint)

    @classmethod
    def as_captions(cls, corpus: Corpus) -> Corpus:
        return vcr.with_true_choices(corpus)


# By a data set's `format` in the config.
PRETRAINING_FORMATS: dict[str, type[Pretraining]] = {"captions": Pretraining, "vcr": VcrPretraining}
