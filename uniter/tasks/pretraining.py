"""Pretraining: the task, and its plan of steps that mix data sets and objectives."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.data.packing import SEQUENCES, TARGETS, TOKENS, GlobalBatch, Packer, Sharding, Step
from uniter.data.plan import Mixture, Pairs, PairStream
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.objectives import OBJECTIVES, PAPER_OBJECTIVES, Masking
from uniter.tasks import vcr
from uniter.tasks.finetuning.predictions import ranked
from uniter.tasks.one_pass import OnePassSource
from uniter.tasks.pretraining_model import NOT_MASKED, UniterForPreTraining
from uniter.tasks.task import (
    SWEEP_SEQUENCES,
    Prediction,
    Result,
    Runner,
    Task,
    TaskSettings,
    concatenate,
)


class PretrainingSettings(TaskSettings):
    """What a pretrained model's config says of its heads, and a prefix for scores' names.

    Attributes:
        objectives: those that it has beyond the paper's.
        untrained: those of the paper's whose heads are still random.
    """

    objectives: list[str] = []
    untrained: list[str] = []
    score_prefix: str = ""


class Pretraining(Task):
    """The task of a pretrained model: scoring its objectives, matching, and filling in masks."""

    Settings = PretrainingSettings
    model_class = UniterForPreTraining
    title = "image-text matching and masked words"
    example_call = '"photo.jpg", "A [MASK] on the grass."'
    pretrained_heads = ("itm_output", "cls.predictions")
    keeps_masks = ranks_pairs = True

    @classmethod
    def as_captions(cls, corpus: Corpus) -> Corpus:
        """Return the corpus with one text for each example."""
        return corpus

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        """Score each objective that the model has a trained head for, and the store labels for."""
        has_soft_labels = self.corpus.store.manifest.num_classes > 0
        names = [
            name
            for name, objective in OBJECTIVES.items()
            if name in (*PAPER_OBJECTIVES, *self.settings.objectives)
            and name not in self.settings.untrained
            and (has_soft_labels or not objective.needs_soft_labels)
        ]
        corpus = self.as_captions(self.corpus)
        sources = validation_sources(self.settings.score_prefix, corpus, names, self.sharding)
        return Result({k: v for source in sources for k, v in source.scores(runner).items()})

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
        encoder = self.corpus.encoder
        probabilities = logits[:, : len(encoder.tokenizer)].softmax(1)
        return [
            {"mask": mask, "word": encoder.word(word), "score": score}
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


@dataclass(frozen=True)
class MixedData:
    """One data set of a run.

    Attributes:
        objectives: those that it trains.
        key: where the config gives their weights.
    """

    name: str
    train: Corpus
    validation: Corpus | None
    objectives: list[str]
    key: str

    def __post_init__(self) -> None:
        for name in self.objectives:
            if OBJECTIVES[name].needs_soft_labels and not self.train.store.manifest.num_classes:
                raise UniterError(
                    f"{self.train.store} has no soft labels, which {name} needs. "
                    f"Set {self.key}.{name}=0."
                )


class Source:
    """The steps of one objective on one corpus.

    Args:
        data_set: the corpus's name in the config.
        weights: the weights of any losses that should not have their objective's.
        masking: by default the paper's.
        wrong_images: whether to show every caption with a wrong image.
    """

    examples_per_step: int  # of training

    def __init__(
        self,
        data_set: str,
        corpus: Corpus,
        name: str,
        sharding: Sharding,
        seed: list[int],
        weights: Mapping[str, float] | None = None,
        masking: Masking | None = None,
        wrong_images: bool = False,
    ) -> None:
        self.corpus, self.name = corpus, name
        self.objective = OBJECTIVES[name].with_masking(masking or Masking())
        self.seed = [*seed, zlib.crc32(name.encode())]
        self.stream = PairStream(corpus, 1 if wrong_images else self.objective.mismatch, self.seed)
        self._suffix = "_wrong_image" if wrong_images else ""
        names = [name, *(guest for guest in OBJECTIVES if OBJECTIVES[guest].host == name)]
        losses = {loss: (weights or {}).get(loss, OBJECTIVES[loss].weight) for loss in names}
        self.packer = Packer(data_set, {loss: w for loss, w in losses.items() if w}, sharding)

    def step(self, turn: int, size: int) -> GlobalBatch:
        """Return this source's step number `turn`, of `size` examples."""
        return self.global_batch(self.stream.step(turn, size), turn)

    def load(self, turn: int) -> Step:
        """Return this rank's part of a training step."""
        return self.packer.load(self.step(turn, self.examples_per_step))

    def global_batch(self, pairs: Pairs, number: int) -> GlobalBatch:
        """Mask the pairs as the objective asks. `number` seeds the masks."""
        rng, text = np.random.default_rng([*self.seed, 4, number]), self.corpus.text(pairs.examples)
        sequences = Sequences.of(self.corpus, text, self.corpus.images[pairs.shown])
        return self.objective.make_targets(sequences, text, pairs.shown == pairs.examples, rng)

    def scores(self, runner: Runner) -> dict[str, float]:
        """Return the mean and the accuracy of each loss, over one pass through the corpus."""

        def batch_of(numbers: np.ndarray) -> GlobalBatch:
            start = int(numbers[0])
            return self.global_batch(self.stream.take(start, len(numbers)), start)

        parts = runner.stream(self.packer, batch_of, len(self.corpus), SWEEP_SEQUENCES)
        outputs, scores = concatenate(list(parts)), {}
        for name in self.packer.weights:
            prefix = f"{self.packer.source}/{name}{self._suffix}"
            scores[f"{prefix}/loss"] = float(outputs[f"{name}/loss"].mean(dtype=np.float64))
            scores[f"{prefix}/accuracy"] = OBJECTIVES[name].accuracy(outputs[f"{name}/outcomes"])
        return scores


def validation_sources(
    data_set: str, corpus: Corpus, objectives: list[str], sharding: Sharding
) -> Iterator[Source]:
    """Yield the passes that score these objectives, with the same masks for any run or model."""
    for name in objectives:
        if not OBJECTIVES[name].has_own_steps:
            continue
        yield Source(data_set, corpus, name, sharding, seed=[0])
        if OBJECTIVES[name].is_scored_with_wrong_images:
            yield Source(data_set, corpus, name, sharding, seed=[0], wrong_images=True)


def mixed_sources(
    data_set: MixedData,
    masking: Masking,
    sharding: Sharding,
    seed: list[int],
    examples_per_step: int,
    weights: Mapping[str, float],
) -> list[Source]:
    """Return a source for each objective, with packs so alike that they share compiled blocks."""
    sources = [
        Source(data_set.name, data_set.train, name, sharding, seed, weights, masking)
        for name in data_set.objectives
    ]
    limits = [
        s.packer.fix_shapes(partial(s.step, size=examples_per_step), s.corpus.longest())
        for s in sources
    ]
    largest = np.max(limits, axis=0)
    for source, limit in zip(sources, limits, strict=True):
        source.examples_per_step = examples_per_step
        limit[[TOKENS, SEQUENCES]] = largest[[TOKENS, SEQUENCES]]
        if source.packer.is_per_example:
            limit[TARGETS] = limit[SEQUENCES]
    return sources


class PretrainingPlan:
    """The `TrainingPlan` of pretraining, in which each step draws one source by its weight.

    Args:
        sources_of: given a data set and its seed, returns its sources with their weights.
        scoring: the sharding of validation.
    """

    def __init__(
        self,
        data: list[MixedData],
        sources_of: Callable[[MixedData, list[int]], Mapping[Any, float]],
        scoring: Sharding,
        steps: int,
        seed: int,
    ) -> None:
        self.data = data
        self._validations: list[Source] = []
        weights: dict[Source | OnePassSource, float] = {}
        for data_set in sorted(data, key=lambda data_set: data_set.name):
            name = data_set.name
            weights |= sources_of(data_set, [seed, zlib.crc32(name.encode())])
            if held_out := data_set.validation:
                self._validations += validation_sources(
                    name, held_out, data_set.objectives, scoring
                )
        self.sources = list(weights)
        self._mixture = Mixture(list(weights.values()), steps, [seed])

    def step(self, number: int) -> Step:
        index, turn = self._mixture[number]
        return self.sources[index].load(turn)

    def steps_on(self, data_set: MixedData) -> int:
        """Return how many of the run's steps draw their examples from this data set."""
        pairs = zip(self.sources, self._mixture.counts, strict=True)
        return sum(int(count) for source, count in pairs if source.corpus is data_set.train)

    def validate(self, runner: Runner) -> dict[str, float]:
        return {k: v for source in self._validations for k, v in source.scores(runner).items()}

    def validation_score(self, scores: dict[str, float]) -> None:
        return None
