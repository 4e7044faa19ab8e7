"""The numbers that explain one example."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from uniter.tasks.finetuning.predictions import Prediction

FORMAT_VERSION = 1


class Word(NamedTuple):
    """`start` and `end` count characters of `Explanation.text`. `tokens` are rows of the plan."""

    text: str
    start: int
    end: int
    tokens: list[int]


@dataclass(frozen=True)
class Explanation:
    """Of T tokens, CLS and SEP among them, and N regions.

    Attributes:
        answers: the prediction, as `Predictor` gives it.
        readings: a fusion's gates or weights, as {kind: {modality: value}}.
        text: for VCR, the question followed by the best answer and its best rationale.
        cost: [T, N], one less the cosine of the encoder's final states.
        plan: [T, N], the cheapest way to move 1/T from each token so that each region gets 1/N.
            Where each of two photos has a sequence of its own, this is their two plans, halved.
        boxes: [N, 4], as x1, y1, x2, y2 divided by the photo's width and height.
        owners: [N], the number of each region's photo.
        photos: upright. Ready features without a photo have a blank one.
        is_joint: whether words and regions attend to each other in this model.
    """

    task: str
    answers: Prediction
    readings: dict[str, dict[str, float]]
    text: str
    tokens: list[str]
    words: list[Word]
    cost: np.ndarray
    plan: np.ndarray
    boxes: np.ndarray
    owners: np.ndarray
    photos: list[Image.Image]
    is_joint: bool

    @property
    def distance(self) -> float:
        """What WRA approximates in training."""
        return float((self.cost * self.plan).sum())

    @cached_property
    def shares(self) -> np.ndarray:
        """[words, N]: the part of each word that goes to each region. Rows sum to 1."""
        mass = self._by_word(self.plan)
        return mass / mass.sum(1, keepdims=True)

    @cached_property
    def similarities(self) -> np.ndarray:
        """[words]: each word's mean cosine with the regions that it goes to."""
        return 1 - self._by_word(self.cost * self.plan).sum(1) / self._by_word(self.plan).sum(1)

    def to_dict(self) -> dict[str, Any]:
        """All but the photos, ready for JSON."""
        plain = ("task", "answers", "readings", "text", "distance", "tokens")
        arrays = ("shares", "similarities", "boxes", "owners", "cost", "plan")
        return (
            {"format_version": FORMAT_VERSION}
            | {name: getattr(self, name) for name in plain}
            | {"words": [word._asdict() for word in self.words]}
            | {name: getattr(self, name).tolist() for name in arrays}
        )

    def _by_word(self, values: np.ndarray) -> np.ndarray:
        return np.stack([values[word.tokens].sum(0) for word in self.words])
