"""Pretraining: the task, and its plan of steps that mix data sets and objectives."""

import zlib
from collections.abc import Iterator, Mapping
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
from uniter.objectives import OBJECTIVES, PAPER_OBJECTIVES
from uniter.tasks import vcr
from uniter.tasks.finetuning.predictions import ranked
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
    """The `objectives` that a model has beyond the paper's, and a prefix for scores' names."""

    objectives: list[str] = []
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
    """One data set of a run. `mix` weighs its objectives, against other data sets' too."""

    name: str
    train: Corpus
    validation: Corpus | None
    mix: Mapping[str, float]

    @property
    def objectives(self) -> list[str]:
        return [name for name in OBJECTIVES if self.mix.get(name)]


class Source:
    """The steps of one objective on one corpus.

    Args:
        data_set: the corpus's name in the config.
        weights: the weights of any losses that should not have their objective's.
        wrong_images: whether to show every caption with a wrong image.
    """

    def __init__(
        self,
        data_set: str,
        corpus: Corpus,
        name: str,
        sharding: Sharding,
        seed: list[int],
        weights: Mapping[str, float] | None = None,
        wrong_images: bool = False,
    ) -> None:
        self.corpus, self.name, self.objective = corpus, name, OBJECTIVES[name]
        if self.objective.needs_soft_labels and not corpus.store.manifest.num_classes:
            raise UniterError(
                f"{corpus.store} has no soft labels, which {name} needs. "
                f"Set data.{data_set}.mix.{name}=0."
            )
        self.seed = [*seed, zlib.crc32(name.encode())]
        self.stream = PairStream(corpus, 1 if wrong_images else self.objective.mismatch, self.seed)
        self._suffix = "_wrong_image" if wrong_images else ""
        names = [name, *(guest for guest in OBJECTIVES if OBJECTIVES[guest].host == name)]
        losses = {loss: (weights or {}).get(loss, OBJECTIVES[loss].weight) for loss in names}
        self.packer = Packer(data_set, {loss: w for loss, w in losses.items() if w}, sharding)

    def step(self, turn: int, size: int) -> GlobalBatch:
        """Return this source's step number `turn`, of `size` examples."""
        return self.global_batch(self.stream.step(turn, size), turn)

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
        yield Source(data_set, corpus, name, sharding, seed=[0])
        if OBJECTIVES[name].is_scored_with_wrong_images:
            yield Source(data_set, corpus, name, sharding, seed=[0], wrong_images=True)


def _fix_shapes(sources: list[Source], examples_per_step: int) -> None:
    """Give all their packs as many tokens and sequences, so that they share compiled blocks."""
    limits = [
        s.packer.fix_shapes(partial(s.step, size=examples_per_step), s.corpus.longest())
        for s in sources
    ]
    largest = np.max(limits, axis=0)
    for source, limit in zip(sources, limits, strict=True):
        limit[[TOKENS, SEQUENCES]] = largest[[TOKENS, SEQUENCES]]
        if source.packer.is_per_example:
            limit[TARGETS] = limit[SEQUENCES]


class PretrainingPlan:
    """The `TrainingPlan` of pretraining. `scoring` is the sharding of validation."""

    def __init__(
        self,
        data: list[MixedData],
        sharding: Sharding,
        scoring: Sharding,
        steps: int,
        examples_per_step: int,
        seed: int,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self.data = data
        self.sources: list[Source] = []
        self._validations: list[Source] = []
        self._examples_per_step = examples_per_step
        ratios = []
        for data_set in sorted(data, key=lambda data_set: data_set.name):
            name, objectives = data_set.name, data_set.objectives
            seeds = [seed, zlib.crc32(name.encode())]
            sources = [
                Source(name, data_set.train, o, sharding, seeds, weights) for o in objectives
            ]
            _fix_shapes(sources, examples_per_step)
            self.sources += sources
            ratios += [data_set.mix[objective] for objective in objectives]
            if held_out := data_set.validation:
                self._validations += validation_sources(name, held_out, objectives, scoring)
        self._mixture = Mixture(ratios, steps, [seed])

    def step(self, number: int) -> Step:
        index, turn = self._mixture[number]
        source = self.sources[index]
        return source.packer.load(source.step(turn, self._examples_per_step))

    def steps_on(self, data_set: MixedData) -> int:
        """Return how many of the run's steps draw their examples from this data set."""
        pairs = zip(self.sources, self._mixture.counts, strict=True)
        return sum(int(count) for source, count in pairs if source.corpus is data_set.train)

    def validate(self, runner: Runner) -> dict[str, float]:
        return {k: v for source in self._validations for k, v in source.scores(runner).items()}

    def validation_score(self, scores: dict[str, float]) -> None:
        return None
