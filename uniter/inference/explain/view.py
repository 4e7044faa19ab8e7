"""Laying out what the picture and the page both show of an explanation, and writing the page."""

import base64
import io
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from uniter.inference.explain.explanation import Explanation, Word

LONG_SIDE = 1200  # pixels
GAP = 0.03  # of the height
SHADE_SIDE = 300  # pixels
SHADE_COLOUR, DARKEST = (10, 14, 28), 0.7
MAX_OUTLINES, MIN_SHARE = 3, 0.1  # the latter, of a word's largest


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Scene:
    """An explanation's photos side by side, and the light that a word throws on them.

    Attributes:
        image: a new one, so that no photo's metadata reaches a picture.
        boxes: the N regions, in its pixels.
    """

    def __init__(self, explanation: Explanation) -> None:
        photos = explanation.photos
        aspects = np.array([photo.width / photo.height for photo in photos])
        height = max(round(LONG_SIDE / max(aspects.sum(), 1)), 1)
        widths = (aspects * LONG_SIDE / max(aspects.sum(), 1)).round().clip(min=1).astype(int)
        lefts = np.cumsum(widths) - widths + round(GAP * height) * np.arange(len(photos))
        self.image = Image.new("RGB", (int(lefts[-1] + widths[-1]), height), "white")
        for photo, left, width in zip(photos, lefts.tolist(), widths.tolist(), strict=True):
            self.image.paste(photo.resize((width, height), reducing_gap=3), (left, 0))
        corners, owners = explanation.boxes.clip(0, 1), explanation.owners[:, None]
        corners[:, 0::2] = corners[:, 0::2] * widths[owners] + lefts[owners]
        corners[:, 1::2] *= height
        self.boxes = [Box(x, y, x2 - x, y2 - y) for x, y, x2, y2 in corners.tolist()]
        self._rows, self._columns = self._coverage(corners, 1), self._coverage(corners, 0)

    def shade(self, shares: np.ndarray) -> Image.Image:
        """Return an overlay that lights each place by the `shares` [N] of its regions."""
        light = (self._rows.T * shares) @ self._columns
        light /= max(light.max(), 1e-12)
        shade = Image.new("RGB", light.shape[::-1], SHADE_COLOUR)
        shade.putalpha(Image.fromarray((255 * DARKEST * (1 - light)).round().astype(np.uint8)))
        return shade

    def _coverage(self, corners: np.ndarray, axis: int) -> np.ndarray:
        """Return [N, cells], how much of each of the shade's rows or columns a region spans."""
        size = self.image.size[axis]
        edges = np.linspace(0, size, -(-size * SHADE_SIDE // max(self.image.size)) + 1)
        return np.diff(edges.clip(corners[:, axis, None], corners[:, axis + 2, None]))


class Spot(NamedTuple):
    """A word, with its shade and its strongest regions as (box, share)."""

    word: Word
    similarity: float
    shade: Image.Image
    outlines: list[tuple[Box, float]]

    @property
    def is_punctuation(self) -> bool:
        return all(unicodedata.category(char).startswith("P") for char in self.word.text)


class Bar(NamedTuple):
    """A bar of a chart. Its score is from 0 to 1, or None for an answer that has none."""

    label: str
    score: float | None


class View:
    """All that is drawn of an explanation: its scene, a spot for each word, and charts.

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
            f"Fusion {kind}s": [Bar(*item) for item in values.items()]
            for kind, values in explanation.readings.items()
        }
        regions = [answer["region"] for answer in answers if "region" in answer]
        self.candidates = [self.scene.boxes[region] for region in regions]
        count = len(self.scene.boxes)
        # Many regions must not hide the photo, nor any a referred box.
        self.region_opacity = 0.9 if count <= 20 and not self.candidates else 0.45
        facts = [explanation.task, f"{count} region{'s' * (count > 1)}"]
        facts.append(f"transport distance {explanation.distance:.3f}")
        self.facts = "  ·  ".join(
            facts + ["text and image encoded apart"] * (not explanation.is_joint)
        )

    def _spot(self, number: int) -> Spot:
        word, shares = self.explanation.words[number], self.explanation.shares[number]
        costs = self.explanation.cost[word.tokens].min(0)
        # Where regions outnumber words, most of a word's shares are equal. The nearest come first.
        order = np.lexsort((costs, -shares.round(9)))[:MAX_OUTLINES]
        outlines = [
            (self.scene.boxes[region], float(shares[region]))
            for region in order
            if shares[region] >= MIN_SHARE * shares.max()
        ]
        similarity = float(self.explanation.similarities[number])
        return Spot(word, similarity, self.scene.shade(shares), outlines)


def _answer_charts(answers: list[dict[str, Any]]) -> dict[str, list[Bar]]:
    charts: dict[str, list[Bar]] = {}
    for place, answer in enumerate(answers, 1):
        rest = {key: value for key, value in answer.items() if key != "score"}
        if "mask" in rest:
            heading, label = f"Words for mask {rest['mask'] + 1}", rest["word"]
        elif "region" in rest:
            corners = ", ".join(f"{edge:.0f}" for edge in rest["box"])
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


def write_page(view: View, path: Path) -> None:
    """Write the view as one HTML page, with no script and no outside request."""
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = _data_url
    path.write_text(environment.get_template("page.html.jinja").render(view=view), "utf-8")


def _data_url(image: Image.Image, kind: str, **options: Any) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
