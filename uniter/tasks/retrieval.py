"""Image-text retrieval: training on random or mined negatives, and recall in both directions."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from uniter.config import Probability
from uniter.data.corpus import Corpus
from uniter.data.packing import GlobalBatch, Packer, Step
from uniter.data.plan import check_has_negatives
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.metrics.scores import recalls
from uniter.objectives import itc
from uniter.tasks.finetuning.predictions import write_json_lines
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.retrieval_model import AllPairs, UniterForImageTextRetrieval
from uniter.tasks.task import Prediction, Result, Runner, TaskSettings

logger = logging.getLogger(__name__)

MAX_LISTED = 10  # results for each query, in the files of predictions
SHORTLIST_PENALTY = 1000.0  # puts a pair that missed the shortlist below all that made it


class RetrievalSettings(TaskSettings):
    """The keys of retrieval.

    Each true pair trains against `negatives` wrong images and as many wrong captions. With
    `candidates`, those are the model's favourites among that many random ones. With `contrastive`,
    they are drawn from the example's group, by the similarity of their embeddings.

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
    """Ranks images for a caption, and captions for an image. An example is a true pair."""

    Settings = RetrievalSettings
    model_class = UniterForImageTextRetrieval
    title = "image-text retrieval"
    needs_encoder = ranks_pairs = True
    pretrained_heads = ("itm_output",)
    structure = ("contrastive",)
    metrics = dict.fromkeys(["mean_recall", "image_r@1", "text_r@1"], 1)

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        """Give each pair a score from 0 to 1."""
        logits = model.match_logits(**inputs)
        if model.is_contrastive:  # its logit is on the scale of a cosine over the temperature
            scores = (logits * model.itc_output.temperature + 1).div(2).clamp(0, 1)
        else:
            scores = logits.sigmoid()
        return [[{"score": score}] for score in scores.tolist()]

    # Training

    def begin(self, examples_per_step: int) -> None:
        check_has_negatives(self.corpus)
        if not self.settings.contrastive:
            return
        self._group = min(self.settings.group, examples_per_step)
        if examples_per_step % self._group or self._group < 2:
            raise UniterError(
                f"Make examples_per_step a multiple of task.group, which is {self.settings.group}."
            )

        def sample(number: int) -> GlobalBatch:
            rng = np.random.default_rng(number)
            return self._groups(rng.integers(len(self.corpus), size=examples_per_step))

        self._group_packer = Packer("a contrastive group", {"itc": 1.0}, self.sharding)
        self._group_packer.fix_shapes(sample, self.longest())

    def loss_weight(self, examples_per_step: int) -> float:
        """Add the two directions' means under hard negatives, as the original does."""
        return 2.0 if self.settings.candidates else 1.0

    def global_batch(self, examples: np.ndarray, rng: np.random.Generator) -> GlobalBatch:
        return self._triplets(examples, self.negatives(examples, self.settings.negatives, rng))

    def step(self, examples: np.ndarray, rng: np.random.Generator, packer: Packer) -> Step:
        settings = self.settings
        if not (settings.candidates or settings.contrastive):
            return super().step(examples, rng, packer)
        drawn = self.negatives(examples, settings.candidates or settings.negatives, rng)

        def keep_hardest(runner: Runner) -> Step:
            texts, shown = (side[:, 1:].ravel() for side in _pairs(examples, drawn))
            scores = self.joint_scores(runner, texts, shown).reshape(drawn.shape)
            best = (-scores).argsort(axis=2, kind="stable")[..., : settings.negatives]
            return packer.load(self._triplets(examples, np.take_along_axis(drawn, best, 2)))

        def contrast_and_rank(runner: Runner) -> Step:
            negatives = self._mine(runner, examples, drawn, rng)
            ranking = packer.load(self._triplets(examples, negatives))
            contrast = self._group_packer.load(self._groups(examples))
            return replace(
                ranking,
                packs=contrast.packs + ranking.packs,
                weights=contrast.weights | ranking.weights,
                targets=dict.fromkeys(contrast.weights, len(examples)) | ranking.targets,
                tokens=contrast.tokens + ranking.tokens,
            )

        then = contrast_and_rank if settings.contrastive else keep_hardest
        return Step(packer.source, [], packer.weights, then=then)

    def negatives(self, examples: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw [examples, 2, count]: examples whose image, and whose caption, is a wrong one."""
        firsts, total = self.corpus.first_examples, len(self.corpus)
        true, shape = self.corpus.image_numbers[examples, None], (len(examples), count)
        images = (true + rng.integers(1, len(firsts), shape)) % len(firsts)
        # An image's captions lie together, so the wrong ones start at the next image's first.
        start = firsts[(true + 1) % len(firsts)]
        captions = (start + rng.integers((firsts[true] - start) % total, size=shape)) % total
        return np.stack([firsts[images], captions], axis=1)

    def _mine(
        self, runner: Runner, examples: np.ndarray, spare: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw `negatives` from each example's group, or from `spare` if it has too few images."""
        embeddings, negatives = self._embed(runner, examples), []
        for group in np.arange(len(examples)).reshape(-1, self._group):
            members, logits = examples[group], _similarities(embeddings[group])
            drawn = hard_negatives(logits, self.corpus.image_numbers[members], spare.shape[2], rng)
            negatives.append(np.where(drawn < 0, spare[group], members[drawn]))
        return np.concatenate(negatives)

    def _groups(self, examples: np.ndarray) -> GlobalBatch:
        """Make each group one target. It then stays in one pack on any number of ranks."""
        images = self.corpus.image_numbers[examples].reshape(-1, self._group)
        return GlobalBatch.per_example(self.sequences(examples), images)

    def _triplets(self, examples: np.ndarray, negatives: np.ndarray) -> GlobalBatch:
        texts, shown = _pairs(examples, negatives)
        labels = (texts == shown).astype(np.float32)
        return GlobalBatch.per_example(self.pair_sequences(texts.ravel(), shown.ravel()), labels)

    # Scoring

    def for_validation(self) -> Self:
        """Take a fixed random sample of `validation_images`, with all their captions."""
        corpus = self.corpus
        images = np.random.default_rng(0).permutation(len(corpus.first_examples))
        rows = corpus.rows[np.isin(corpus.image_numbers, images[: self.settings.validation_images])]
        sample = Corpus(corpus.data, rows, int(corpus.piece_counts.max()))
        check_has_negatives(sample)
        return type(self)(self.settings, self.config, sample, self.sharding)

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        corpus = self.corpus
        check_has_negatives(corpus)
        scores, text_scores = self.rankings(runner, scratch)
        if np.isnan(scores.max()):
            raise UniterError(
                "The model gives NaN. Use the precision fp32, or an earlier checkpoint."
            )

        def write(folder: Path) -> Path:
            ids = np.array(corpus.column("id").to_pylist(), object)
            names = np.array(self.values("images", corpus.first_examples), object)[:, 0]
            by_caption = (
                {"id": ids[example], "images": names[_best(scores[:, example])].tolist()}
                for example in corpus.rows.argsort()
            )
            by_image = (
                {"image": name, "captions": ids[_best(row)].tolist()}
                for name, row in zip(names, text_scores, strict=True)
            )
            write_json_lines(folder / "captions_by_image.jsonl", by_image)
            return write_json_lines(folder / "images_by_caption.jsonl", by_caption)

        method = {"shortlist": self._shortlist} if self._shortlist else {}
        return Result(recalls(scores, corpus.image_numbers, text_scores) | method, write)

    def rankings(
        self, runner: Runner, scratch: Path | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return scores [images, captions]: those that rank images, and those that rank texts."""
        pairs, firsts = AllPairs(self.corpus, runner, self.sharding), self.corpus.first_examples
        if not self.settings.contrastive:
            return (pairs.scores(scratch),) * 2
        rough = _similarities(self._embed(runner, np.arange(len(self.corpus))), firsts)
        if not self._shortlist:
            return (pairs.scores(scratch) + rough,) * 2
        logger.info("Reranking a shortlist of %d for each query, not all pairs", self._shortlist)
        return rerank(rough, lambda i, t: self.joint_scores(runner, t, firsts[i]), self._shortlist)

    def joint_scores(self, runner: Runner, texts: np.ndarray, shown: np.ndarray) -> np.ndarray:
        """Return the ranking head's logit for each of `pair_sequences`."""
        scores = self.sweep(runner, lambda i: self.pair_sequences(texts[i], shown[i]), len(texts))
        return scores[:, 0]

    def pair_sequences(self, texts: np.ndarray, shown: np.ndarray) -> Sequences:
        """Pair the caption of each example in `texts` with the image of that in `shown`."""
        return Sequences.of(self.corpus, self.corpus.text(texts), self.corpus.images[shown])

    def _embed(self, runner: Runner, examples: np.ndarray) -> np.ndarray:
        """Return [examples, 2, width]: the embeddings of each one's text and image."""
        return self.sweep(runner, lambda i: self.sequences(examples[i]), len(examples), "itc")

    @property
    def _shortlist(self) -> int:
        return self.settings.shortlist if self.settings.contrastive else 0


def _pairs(examples: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whose caption and image each sequence has [examples, 1 + 2 * count], true first."""
    true, wrong_images, wrong_captions = examples[:, None], negatives[:, 0], negatives[:, 1]
    same = np.broadcast_to(true, wrong_images.shape)
    return np.hstack([true, same, wrong_captions]), np.hstack([true, wrong_images, same])


def _similarities(embeddings: np.ndarray, shown: np.ndarray | slice = np.s_[:]) -> np.ndarray:
    """Return [images, texts], for the images of the rows `shown` and the texts of all rows."""
    texts, images = torch.from_numpy(embeddings[:, 0]), torch.from_numpy(embeddings[shown, 1])
    return itc.similarities(images, texts).numpy()


def _best(scores: np.ndarray) -> np.ndarray:
    """Return the places of the highest scores, the best first."""
    top = np.argpartition(-scores, min(MAX_LISTED, len(scores)) - 1)[:MAX_LISTED]
    return top[np.argsort(-scores[top], kind="stable")]


def rerank(
    similarities: np.ndarray, joint: Callable[[np.ndarray, np.ndarray], np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return scores [images, captions] by which captions rank images, and images rank captions.

    Args:
        joint: the joint model's logits for pairs, given as their images and their captions.
        size: the length of each query's shortlist.
    """
    values = torch.from_numpy(similarities)
    listed = [
        torch.zeros_like(values, dtype=torch.bool)
        .scatter_(axis, values.topk(min(size, values.shape[axis]), axis).indices, True)
        .numpy()
        for axis in (0, 1)
    ]
    pairs = (listed[0] | listed[1]).nonzero()
    full = similarities.copy()
    full[pairs] += joint(*pairs)
    missed = similarities - SHORTLIST_PENALTY
    return np.where(listed[0], full, missed), np.where(listed[1], full, missed)


def hard_negatives(
    similarities: np.ndarray, images: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw [examples, 2, count]: examples whose image, and whose caption, looks right but is not.

    They come from the softmax of `similarities` [images, captions], since the very nearest is too
    often a fair match. The result is -1 where too few examples have another of `images`.
    """
    wrong = np.where(images[:, None] == images, -np.inf, similarities)
    sides = np.stack([wrong.T, wrong], axis=1)
    sides = np.pad(sides, [(0, 0), (0, 0), (0, count)], constant_values=-np.inf)
    drawn = torch.from_numpy(sides + rng.gumbel(size=sides.shape)).topk(count)
    return torch.where(drawn.values.isfinite(), drawn.indices, -1).numpy()
