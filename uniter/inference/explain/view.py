"""What the picture and the page both show."""

import unicodedata
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from uniter.inference.explain.explanation import Explanation, Word
from uniter.inference.explain.scene import Box, Scene

MOST_OUTLINES, LEAST_SHARE = 3, 0.1  # the latter, of a word's largest


class Spot(NamedTuple):
    """A word, with its shade and its strongest regions as (box, share)."""

    word: Word
    similarity: float
    shade: Image.Image
    outlines: list[tuple[Box, float]]

    @property
    def is_punctuation(self) -> bool:
        return all(unicodedata.category(each).startswith("P") for each in self.word.text)


class Bar(NamedTuple):
    """`score` is from 0 to 1, or None for an answer that has none."""

    label: str
    score: float | None


class View:
    """
    Attributes:
        gallery: the numbers of the spots that get a picture of their own.
        charts: bars by their heading.
        candidates: a referring model's boxes, the best first.
    """

    def __init__(self, explanation: Explanation) -> None:
        self.explanation, self.scene = explanation, Scene(explanation)
        self.spots = [self._spot(number) for number in range(len(explanation.words))]
        numbers = range(len(self.spots))
        self.gallery = [n for n in numbers if not self.spots[n].is_punctuation] or list(numbers)
        answers = explanation.answers
        self.charts = _answer_charts(answers) | {
            f"Fusion {kind}s": [Bar(*each) for each in values.items()]
            for kind, values in explanation.readings.items()
        }
        self.candidates = [self.scene.boxes[each["region"]] for each in answers if "region" in each]

    @property
    def region_opacity(self) -> float:
        """Many regions must not hide the photo, nor any a referred box."""
        return 0.9 if len(self.scene.boxes) <= 20 and not self.candidates else 0.45

    @property
    def facts(self) -> str:
        own = self.explanation
        regions = f"{len(own.boxes)} region{'s' * (len(own.boxes) > 1)}"
        apart = [] if own.is_joint else ["text and image encoded apart"]
        return "  ·  ".join([own.task, regions, f"transport distance {own.distance:.3f}", *apart])

    def _spot(self, number: int) -> Spot:
        own = self.explanation
        word, shares = own.words[number], own.shares[number]
        # Where regions outnumber words, most of a word's shares are equal. The nearest come first.
        order = np.lexsort((own.cost[word.tokens].min(0), -shares.round(9)))[:MOST_OUTLINES]
        outlines = [
            (self.scene.boxes[region], float(shares[region]))
            for region in order
            if shares[region] >= LEAST_SHARE * shares.max()
        ]
        return Spot(word, float(own.similarities[number]), self.scene.shade(shares), outlines)


def _answer_charts(answers: list[dict[str, Any]]) -> dict[str, list[Bar]]:
    charts: dict[str, list[Bar]] = {}
    for place, answer in enumerate(answers, 1):
        rest = {key: value for key, value in answer.items() if key != "score"}
        if "mask" in rest:
            heading, label = f"Words for mask {rest['mask'] + 1}", rest["word"]
        elif "region" in rest:
            corners = ", ".join(f"{each:.0f}" for each in rest["box"])
            heading, label = "Referred box", f"{place}.  [{corners}]"
        elif rest:
            value = next(iter(rest.values()))
            heading, label = "Answer", f"{value:.6g}" if isinstance(value, float) else str(value)
        else:
            heading, label = "Match", "How well the text fits the image"
        charts.setdefault(heading, []).append(Bar(label, answer.get("score")))
    if answers and "rationale" in (best := answers[0]):
        charts["Rationale for the best answer"] = [Bar(best["rationale"], best["rationale_score"])]
    return charts or {"Answer": [Bar("No label passes the model's threshold", None)]}
