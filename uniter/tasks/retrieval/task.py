"""Triplet training, with random or mined negatives, and recall over all pairs."""

import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt, model_validator

from uniter.data.corpus import Corpus
from uniter.data.plan import check_has_negatives
from uniter.data.sequences import Sequences
from uniter.metrics.retrieval import recalls
from uniter.tasks.finetuning.predictions import write_json_lines
from uniter.tasks.finetuning.task import DownstreamTask, Result, TaskSettings
from uniter.tasks.packer import Draft, Packer
from uniter.tasks.retrieval.all_pairs import AllPairs
from uniter.tasks.retrieval.model import UniterForImageTextRetrieval
from uniter.tasks.task import Runner, Step

LISTED = 10


class RetrievalSettings(TaskSettings):
    """Each true pair trains against `negatives` wrong images and as many wrong captions.

    With `candidates`, those are the model's own favourites among that many random ones.
    """

    negatives: PositiveInt = 1
    candidates: NonNegativeInt = 0
    validation_images: PositiveInt = 400

    @model_validator(mode="after")
    def _enough_candidates(self) -> Self:
        if 0 < self.candidates < self.negatives:
            raise ValueError("candidates must be 0, or at least negatives.")
        return self


class Retrieval(DownstreamTask):
    Settings = RetrievalSettings
    model_class = UniterForImageTextRetrieval
    label_column = None
    needs_encoder = True
    metrics = dict.fromkeys(["mean_recall", "image_r@1", "text_r@1"], 1)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        check_has_negatives(self.corpus)
        _, self._firsts, self._owners, self._counts = np.unique(
            self.corpus.image_ids, return_index=True, return_inverse=True, return_counts=True
        )

    def loss_weight(self, examples_per_step: int) -> float:
        """With hard negatives, the original adds the two directions' means."""
        return 2.0 if self.settings.candidates else 1.0

    def draft(self, examples: np.ndarray, rng: np.random.Generator) -> Draft:
        return self._triplets(examples, self.negatives(examples, self.settings.negatives, rng))

    def step(self, examples: np.ndarray, rng: np.random.Generator, packer: Packer) -> Step:
        if not self.settings.candidates:
            return super().step(examples, rng, packer)
        candidates = self.negatives(examples, self.settings.candidates, rng)
        texts, shown = (side[:, 1:].ravel() for side in _pairs(examples, candidates))

        def keep_hardest(runner: Runner) -> Step:
            scores = self.sweep(
                runner, lambda i: self.pair_sequences(texts[i], shown[i]), len(texts)
            )
            order = (-scores).reshape(candidates.shape).argsort(axis=2, kind="stable")
            hardest = np.take_along_axis(candidates, order[..., : self.settings.negatives], 2)
            return packer.load(self._triplets(examples, hardest))

        return Step(packer.source, [], packer.weights, then=keep_hardest)

    def for_validation(self) -> Self:
        """A fixed random sample of `validation_images`, with all their captions."""
        corpus, task = self.corpus, copy.copy(self)
        images = np.random.default_rng(0).permutation(len(self._firsts))
        rows = corpus.rows[np.isin(self._owners, images[: self.settings.validation_images])]
        task.corpus = Corpus(corpus.data, rows, int(corpus.piece_counts.max()))
        return task

    def evaluate(self, runner: Runner, scratch: Path | None = None) -> Result:
        pairs = AllPairs(self.corpus, runner, self.share)
        scores = pairs.scores(scratch)

        def write(folder: Path) -> Path:
            ids = np.array(self.corpus.column("id").to_pylist(), object)
            names = np.array([name for [name] in self.values("images", pairs.firsts)], object)
            by_caption = (
                {"id": ids[example], "images": names[_best(scores[:, example])].tolist()}
                for example in self.corpus.rows.argsort()
            )
            by_image = (
                {"image": name, "captions": ids[_best(row)].tolist()}
                for name, row in zip(names, scores, strict=True)
            )
            write_json_lines(folder / "captions_by_image.jsonl", by_image)
            return write_json_lines(folder / "images_by_caption.jsonl", by_caption)

        return Result(recalls(scores, pairs.owners), write)

    def negatives(self, examples: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """[examples, 2, count]: examples whose image, and examples whose caption, is wrong."""
        own, shape = self._owners[examples, None], (len(examples), count)
        images = (own + rng.integers(1, len(self._firsts), shape)) % len(self._firsts)
        after_own, others = (
            self._firsts[own] + self._counts[own],
            len(self.corpus) - self._counts[own],
        )
        captions = (after_own + rng.integers(others, size=shape)) % len(self.corpus)
        return np.stack([self._firsts[images], captions], axis=1)

    def _triplets(self, examples: np.ndarray, negatives: np.ndarray) -> Draft:
        texts, shown = _pairs(examples, negatives)
        labels = (texts == shown).astype(np.float32)
        return Draft.per_example(self.pair_sequences(texts.ravel(), shown.ravel()), labels)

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
