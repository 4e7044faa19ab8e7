"""Training against random or mined negatives, and recall over all pairs or a shortlist."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from uniter.config import Probability
from uniter.data.corpus import Corpus
from uniter.data.packing import GlobalBatch
from uniter.data.plan import check_has_negatives
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.metrics.scores import recalls
from uniter.objectives import itc
from uniter.tasks.finetuning.predictions import Prediction, write_json_lines
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.retrieval.all_pairs import AllPairs, distinct_images
from uniter.tasks.retrieval.contrast import Groups, embed, rerank, similarities
from uniter.tasks.retrieval.model import UniterForImageTextRetrieval
from uniter.tasks.steps import Packer, Runner, Step
from uniter.tasks.task import Result, TaskSettings

logger = logging.getLogger(__name__)

LISTED = 10


class RetrievalSettings(TaskSettings):
    """Each true pair trains against `negatives` wrong images and as many wrong captions.

    With `candidates`, those are the model's own favourites among that many random ones. With
    `contrastive`, they are drawn from the example's group, by the similarity of their embeddings.

    Attributes:
        group: how many examples are each other's negatives in the contrastive loss.
        shortlist: how many candidates a contrastive model reranks for each query. 0 means all.
    """

    negatives: PositiveInt = 1
    candidates: NonNegativeInt = 0
    validation_images: PositiveInt = 400
    feature_dropout: Probability = 0.0
    contrastive: bool = False
    group: Annotated[int, Field(ge=2)] = 128
    shortlist: NonNegativeInt = 20

    @model_validator(mode="after")
    def _enough_candidates(self) -> Self:
        if 0 < self.candidates < self.negatives:
            raise ValueError("candidates must be 0, or at least negatives.")
        if self.candidates and self.contrastive:
            raise ValueError("contrastive mines its own negatives, so leave candidates at 0.")
        return self


class Retrieval(DownstreamTask):
    Settings = RetrievalSettings
    model_class = UniterForImageTextRetrieval
    title = "image-text retrieval"
    needs_encoder = ranks_pairs = True
    pretrained_heads = ("itm_output",)
    structure = ("contrastive",)
    metrics = dict.fromkeys(["mean_recall", "image_r@1", "text_r@1"], 1)

    @cached_property
    def _images(self) -> tuple[np.ndarray, np.ndarray]:
        check_has_negatives(self.corpus)  # only now, as a prediction needs none
        return distinct_images(self.corpus)

    @property
    def firsts(self) -> np.ndarray:
        """[images], an example of each distinct image."""
        return self._images[0]

    @property
    def owners(self) -> np.ndarray:
        """[examples], each one's place among the distinct images."""
        return self._images[1]

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.bincount(self.owners)

    @property
    def _shortlist(self) -> int:
        return self.settings.shortlist if self.settings.contrastive else 0

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        """Give each pair a score from 0 to 1."""
        logits = model.match_logits(**inputs)
        if model.is_contrastive:  # its logit is on the scale of a cosine over the temperature
            scores = (logits * itc.TEMPERATURE + 1).div(2).clamp(0, 1)
        else:
            scores = logits.sigmoid()
        return [[{"score": score}] for score in scores.tolist()]

    def begin(self, examples_per_step: int) -> None:
        if self.settings.contrastive:
            self._groups = Groups(self, self.owners, examples_per_step)

    def loss_weight(self, examples_per_step: int) -> float:
        """With hard negatives, the original adds the two directions' means."""
        return 2.0 if self.settings.candidates else 1.0

    def global_batch(self, examples: np.ndarray, rng: np.random.Generator) -> GlobalBatch:
        return self._triplets(examples, self.negatives(examples, self.settings.negatives, rng))

    def step(self, examples: np.ndarray, rng: np.random.Generator, packer: Packer) -> Step:
        if self.settings.contrastive:
            return self._contrastive_step(examples, rng, packer)
        if not self.settings.candidates:
            return super().step(examples, rng, packer)
        candidates = self.negatives(examples, self.settings.candidates, rng)
        texts, shown = (side[:, 1:].ravel() for side in _pairs(examples, candidates))

        def keep_hardest(runner: Runner) -> Step:
            scores = self._joint(runner, texts, shown)
            order = (-scores).reshape(candidates.shape).argsort(axis=2, kind="stable")
            hardest = np.take_along_axis(candidates, order[..., : self.settings.negatives], 2)
            return packer.load(self._triplets(examples, hardest))

        return Step(packer.source, [], packer.weights, then=keep_hardest)

    def _contrastive_step(
        self, examples: np.ndarray, rng: np.random.Generator, packer: Packer
    ) -> Step:
        at_random = self.negatives(examples, self.settings.negatives, rng)

        def contrast_and_rank(runner: Runner) -> Step:
            negatives = self._groups.mine(runner, examples, at_random, rng)
            return self._groups.before(packer.load(self._triplets(examples, negatives)), examples)

        return Step(packer.source, [], packer.weights, then=contrast_and_rank)

    def for_validation(self) -> Self:
        """A fixed random sample of `validation_images`, with all their captions."""
        corpus = self.corpus
        images = np.random.default_rng(0).permutation(len(self.firsts))
        rows = corpus.rows[np.isin(self.owners, images[: self.settings.validation_images])]
        sample = Corpus(corpus.data, rows, int(corpus.piece_counts.max()))
        return type(self)(self.settings, self.config, sample, self.sharding)

    def rankings(
        self, runner: Runner, scratch: Path | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores [images, captions] by which captions rank images, and images rank captions."""
        pairs = AllPairs(self.corpus, runner, self.sharding)
        if not self.settings.contrastive:
            return (pairs.scores(scratch),) * 2
        rough = similarities(embed(self, runner, np.arange(len(self.corpus))), self.firsts)
        if not self._shortlist:
            return (pairs.scores(scratch) + rough,) * 2
        logger.info("Reranking a shortlist of %d for each query, not all pairs", self._shortlist)
        return rerank(rough, lambda i, t: self._joint(runner, t, self.firsts[i]), self._shortlist)

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        check_has_negatives(self.corpus)
        scores, text_scores = self.rankings(runner, scratch)
        if np.isnan(scores.max()):
            raise UniterError(
                "The model gives NaN. Use the precision fp32, or an earlier checkpoint."
            )

        def write(folder: Path) -> Path:
            ids = np.array(self.corpus.column("id").to_pylist(), object)
            names = np.array([name for [name] in self.values("images", self.firsts)], object)
            by_caption = (
                {"id": ids[example], "images": names[_best(scores[:, example])].tolist()}
                for example in self.corpus.rows.argsort()
            )
            by_image = (
                {"image": name, "captions": ids[_best(row)].tolist()}
                for name, row in zip(names, text_scores, strict=True)
            )
            write_json_lines(folder / "captions_by_image.jsonl", by_image)
            return write_json_lines(folder / "images_by_caption.jsonl", by_caption)

        method = {"shortlist": self._shortlist} if self._shortlist else {}
        return Result(recalls(scores, self.owners, text_scores) | method, write)

    def negatives(self, examples: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """[examples, 2, count]: examples whose image, and examples whose caption, is wrong."""
        own, shape = self.owners[examples, None], (len(examples), count)
        images = (own + rng.integers(1, len(self.firsts), shape)) % len(self.firsts)
        after_own, others = (
            self.firsts[own] + self._counts[own],
            len(self.corpus) - self._counts[own],
        )
        captions = (after_own + rng.integers(others, size=shape)) % len(self.corpus)
        return np.stack([self.firsts[images], captions], axis=1)

    def _triplets(self, examples: np.ndarray, negatives: np.ndarray) -> GlobalBatch:
        texts, shown = _pairs(examples, negatives)
        labels = (texts == shown).astype(np.float32)
        return GlobalBatch.per_example(self.pair_sequences(texts.ravel(), shown.ravel()), labels)

    def _joint(self, runner: Runner, texts: np.ndarray, shown: np.ndarray) -> np.ndarray:
        scores = self.sweep(runner, lambda i: self.pair_sequences(texts[i], shown[i]), len(texts))
        return scores[:, 0]

    def pair_sequences(self, texts: np.ndarray, shown: np.ndarray) -> Sequences:
        return Sequences.of(self.corpus, self.corpus.text(texts), self.corpus.images[shown])


def _pairs(examples: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whose caption and whose image [examples, 1 + 2 * count] each sequence has, the true first."""
    true, wrong_images, wrong_captions = examples[:, None], negatives[:, 0], negatives[:, 1]
    same = np.broadcast_to(true, wrong_images.shape)
    return np.hstack([true, same, wrong_captions]), np.hstack([true, wrong_images, same])


def _best(scores: np.ndarray) -> np.ndarray:
    top = np.argpartition(-scores, min(LISTED, len(scores)) - 1)[:LISTED]
    return top[np.argsort(-scores[top], kind="stable")]
