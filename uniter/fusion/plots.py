"""Pictures of what a fusion has learned."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from uniter.files import atomic

MAX_LABELS = 40
MAX_CHARACTERS = 32
STYLE: Any = {
    "text.parse_math": False,  # labels such as "$5 to $10" are not formulas
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
}


@rc_context(STYLE)
def plot_interactions(
    path: Path, shares: Mapping[str, float], scores: Mapping[str, float], metric: str = "score"
) -> None:
    """Write a PNG of each part's share of the variance, beside its score on `metric`."""
    figure = Figure(figsize=(10, 1 + 0.5 * max(len(shares), len(scores))))
    left, right = figure.subplots(1, 2)
    _bars(left, shares, "Share of the logits' variance", "{:.1%}", "tab:blue")
    _bars(right, scores, metric, "{:.3f}", "tab:orange")
    _save(figure, path)


@rc_context(STYLE)
def plot_readings(
    path: Path,
    table: ArrayLike,
    labels: Sequence[str],
    modalities: Sequence[str],
    title: str = "Mean gate",
) -> None:
    """Write a PNG heat map of the first rows of `table` [labels, modalities], from 0 to 1."""
    values = np.asarray(table, float)[:MAX_LABELS]
    if len(labels) > MAX_LABELS:
        title += f" (first {MAX_LABELS} of {len(labels):,} labels)"
    figure = Figure(figsize=(3.5 + len(modalities), 1.3 + 0.28 * len(values)))
    figure.suptitle(title)
    axes = figure.subplots()
    axes.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(modalities)), _shortened(modalities), rotation=30, ha="right")
    axes.set_yticks(range(len(values)), _shortened(labels[:MAX_LABELS]))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for row, column in np.argwhere(np.isfinite(values)).tolist():
        value = values[row, column]
        colour = "white" if value > 0.6 else "black"
        axes.text(column, row, f"{value:.2f}", color=colour, ha="center", va="center")
    _save(figure, path)


def _bars(axes: Axes, values: Mapping[str, float], title: str, form: str, colour: str) -> None:
    bars = axes.barh(_shortened(list(values)), list(values.values()), color=colour)
    axes.bar_label(bars, fmt=form, padding=3)
    axes.set(title=title, xticks=[], xmargin=0.25)
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()


def _shortened(names: Sequence[str]) -> list[str]:
    lines = (" ".join(name.split()) for name in names)
    return [x if len(x) <= MAX_CHARACTERS else x[: MAX_CHARACTERS - 1] + "…" for x in lines]


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png")
