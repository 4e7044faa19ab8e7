"""Drawing an explanation as a PNG: the text, the photo and the answers, and a photo per word."""

import logging
import warnings
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from PIL import Image

from uniter.inference.canvas import FAINT, INK, MARGIN, SOFT, STYLE, WIDTH, Canvas, one_line, wrap
from uniter.inference.explain.view import Bar, Box, View

logger = logging.getLogger(__name__)

WORD, REFERRED, BAR = "#ffc233", "#19d3a2", "#2f6fde"
MAX_WORDS, MAX_BARS, MAX_CHARTS, MAX_CHARACTERS = 60, 10, 5, 600
# In inches.
PHOTO_WIDTH, PHOTO_HEIGHT, GAP, LABEL_HEIGHT = 7.0, 3.5, 0.14, 0.3
HALO = withStroke(linewidth=2, foreground=INK)
LEGEND = (
    "Light: where the optimal transport plan sends the word.  Outlines: its strongest regions.  "
    "Number: its cosine with its regions."
)


def draw_picture(view: View, path: Path) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        _draw(view, path)
    if any("Glyph" in str(warning.message) for warning in caught):
        logger.warning("The picture's font lacks some of these characters. The .html page has all.")


@rc_context(STYLE)
def _draw(view: View, path: Path) -> None:
    canvas, text = Canvas(), one_line(view.explanation.text, MAX_CHARACTERS)
    size = 17 if len(text) < 140 else 12
    y = MARGIN
    for line in wrap(text, WIDTH, size, "bold"):
        canvas.text(MARGIN, y, line, size, weight="bold")
        y += size / 52
    canvas.text(MARGIN, y + 0.02, view.facts, 10, SOFT)
    y += 0.4

    aspect = view.scene.image.width / view.scene.image.height
    width = min(PHOTO_WIDTH, PHOTO_HEIGHT * aspect)
    _overview(_photo(canvas, MARGIN, y, width, view.scene.image, view), view)
    below, left = y, MARGIN + width + 0.4
    for heading, bars in list(view.charts.items())[:MAX_CHARTS]:
        below = _chart(canvas, left, below, heading, bars)
    if len(view.charts) > MAX_CHARTS:
        canvas.text(left, below, f"and {len(view.charts) - MAX_CHARTS} more", 9, SOFT)
    y = _gallery(canvas, max(below, y + width / aspect) + 0.3, view, aspect)
    canvas.text(MARGIN, y, LEGEND, 9, SOFT)
    canvas.save(path, y + 0.15)


def _overview(axes: Axes, view: View) -> None:
    for colour, line, alpha in ((INK, 1.6, 0.4), ("white", 0.7, 1)):
        for box in view.scene.boxes:
            _outline(axes, box, colour, line, alpha=alpha * view.region_opacity)
    for place, box in reversed(list(enumerate(view.candidates, 1))):
        _outline(axes, box, REFERRED, *((3, "-") if place == 1 else (1.1, "--")))
        label = axes.annotate(str(place), box[:2], (4, -4), textcoords="offset points", va="top")
        label.set(color="white", weight="bold", path_effects=[HALO])


def _chart(canvas: Canvas, x: float, y: float, heading: str, bars: list[Bar]) -> float:
    """Draw a chart, and return the y at which it ends."""
    width = min(MARGIN + WIDTH - x, 5.5)
    rest = f" (first {MAX_BARS} of {len(bars):,})" * (len(bars) > MAX_BARS)
    canvas.heading(x, y, heading + rest)
    y += 0.27
    for label, score in bars[:MAX_BARS]:
        weight = "bold" if score is None else "normal"
        for line in wrap(one_line(label, 200), width - 0.6, 11, weight):
            canvas.text(x, y, line, 11, weight=weight)
            y += 0.2
        if score is not None:
            canvas.text(x + width, y - 0.2, f"{score:.3f}", 11, ha="right")
            canvas.block(x, y, width, 0.06, FAINT)
            canvas.block(x, y, width * score, 0.06, BAR)
        y += 0.16
    return y + 0.16


def _gallery(canvas: Canvas, y: float, view: View, aspect: float) -> float:
    """Draw a small photo for each word, and return the y at which they end."""
    spots = [view.spots[number] for number in view.gallery[:MAX_WORDS]]
    rest = f" (first {MAX_WORDS} of {len(view.gallery)})" * (len(view.gallery) > MAX_WORDS)
    canvas.heading(MARGIN, y, "Where each word goes" + rest)
    y += 0.28
    rows, columns = _grid(len(spots), aspect)
    pitch = (WIDTH + GAP) / columns
    width = min(pitch - GAP, PHOTO_HEIGHT * aspect)
    height = width / aspect
    # Not `thumbnail`, which rounds the short side of a sliver down to no pixels.
    size = canvas.pixels(width), canvas.pixels(height)
    small = view.scene.image.resize(size, reducing_gap=2).convert("RGBA")
    for place, spot in enumerate(spots):
        left = MARGIN + place % columns * pitch
        top = y + place // columns * (height + LABEL_HEIGHT + GAP)
        lit = Image.alpha_composite(small, spot.shade.resize(size, Image.Resampling.BILINEAR))
        axes = _photo(canvas, left, top, width, lit, view)
        for rank, (box, _) in enumerate(spot.outlines):
            _outline(axes, box, WORD, 0.7 if rank else 1.6)
        label = one_line(spot.word.text, max(int((pitch - GAP - 0.35) * 10), 4))
        canvas.text(left, top + height + 0.06, label, 11, weight="bold")
        right = left + pitch - GAP
        canvas.text(right, top + height + 0.08, f"{spot.similarity:.2f}", 9, SOFT, ha="right")
    return y + rows * (height + LABEL_HEIGHT + GAP)


def _grid(count: int, aspect: float) -> tuple[int, int]:
    """Return the rows and columns that give each photo a fair area, and leave few places empty."""
    side = 1.9 if count <= 20 else 1.5
    ideal = min(max(round(WIDTH / (side * aspect**0.5)), 2), 8)
    columns = min((ideal, ideal + 1, ideal - 1), key=lambda across: -count % across)
    return -(-count // columns), columns


def _photo(
    canvas: Canvas, x: float, y: float, width: float, image: Image.Image, view: View
) -> Axes:
    """Draw an image on axes that count in the scene's pixels."""
    across, down = view.scene.image.size
    axes = canvas.axes(x, y, width, width * down / across)
    axes.imshow(image, extent=(0, across, down, 0), aspect="auto")
    axes.set_axis_off()
    return axes


def _outline(
    axes: Axes, box: Box, colour: str, line: float, dashes: str = "-", **style: Any
) -> None:
    outline = Rectangle(box[:2], *box[2:], fill=False, clip_on=False, **style)
    outline.set(edgecolor=colour, linewidth=line, linestyle=dashes)
    axes.add_artist(outline)
