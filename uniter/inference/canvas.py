"""The canvas, colours and text fitting that `uniter report` and `uniter explain` draw with."""

import textwrap
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D

WIDTH, MARGIN, DPI = 11.2, 0.4, 130
INK, SOFT, FAINT = "#1b2230", "#5f6b7c", "#e9edf2"
STYLE: Any = {
    "text.parse_math": False,  # "$5 to $10" is no formula
    "text.usetex": False,
    "savefig.bbox": "standard",
    "figure.constrained_layout.use": False,
    "figure.autolayout": False,
}


class Canvas:
    """A picture that is laid out in inches from the top left, and is as long as its content.

    It is `WIDTH` wide between two margins. Use it under `rc_context(STYLE)`.
    """

    def __init__(self) -> None:
        self.figure = Figure(dpi=DPI)
        self._flip = Affine2D()  # set once the height is known
        self.inches = self._flip + self.figure.dpi_scale_trans
        self._places: dict[Axes, tuple[float, float, float, float]] = {}

    def text(
        self, x: float, y: float, text: str, size: float, colour: str = INK, **style: Any
    ) -> None:
        """Draw a line of text whose top is at `y`."""
        baseline = y + 0.8 * size / 72
        self.figure.text(x, baseline, text, size=size, color=colour, transform=self.inches, **style)

    def heading(self, x: float, y: float, text: str) -> None:
        self.text(x, y, text.upper(), 9, SOFT, weight="bold")

    def block(self, x: float, y: float, width: float, height: float, colour: Any) -> None:
        self.figure.add_artist(
            Rectangle((x, y), width, height, fc=colour, lw=0, transform=self.inches)
        )

    def axes(self, x: float, y: float, width: float, height: float) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1))
        self._places[axes] = x, y, width, height
        return axes

    @staticmethod
    def pixels(inches: float) -> int:
        return max(round(inches * DPI), 1)

    def save(self, path: Path, bottom: float) -> None:
        across, down = WIDTH + 2 * MARGIN, bottom + MARGIN
        self.figure.set_size_inches(across, down)
        self._flip.clear().scale(1, -1).translate(0, down)
        for axes, (x, y, width, height) in self._places.items():
            axes.set_position((x / across, 1 - (y + height) / down, width / across, height / down))
        self.figure.savefig(path, format="png", dpi=DPI, facecolor="white")


def wrap(text: str, inches: float, size: float, weight: str = "normal") -> list[str]:
    """Break text into lines that are no wider than `inches` in this font."""
    font, lines = FontProperties(size=size, weight=weight), [text]
    while True:
        widths = [text_to_path.get_text_width_height_descent(x, font, False)[0] / 72 for x in lines]
        longest = max(map(len, lines))
        if max(widths) <= inches or longest == 1:
            return lines
        lines = textwrap.wrap(text, max(int(longest * inches / max(widths)), 1))


def one_line(text: str, max_length: int) -> str:
    """Shorten text to `max_length` characters, without line breaks or control codes."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"
