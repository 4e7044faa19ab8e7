"""One picture of the curves of one or more runs."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from uniter.errors import UniterError
from uniter.files import atomic
from uniter.inference.curves import LOG, Curve, find_log, read_curves, thin
from uniter.inference.sheet import FAINT, MARGIN, SOFT, STYLE, WIDTH, Sheet, one_line

logger = logging.getLogger(__name__)

SECTIONS = LOSSES, SCORES, PROGRESS = "Losses", "Validation scores", "Optimiser and speed"
MOST_POINTS, MOST_DOTS, MOST_PANELS, MOST_RUNS = 300, 40, 200, 100
COLUMNS, ROW_HEIGHT, TICK_ROOM = 4, 2.15, 0.55  # inches
AXES: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": SOFT,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "font.size": 8,
    "xtick.color": SOFT,
    "ytick.color": SOFT,
    "ytick.major.size": 0,
}

# Section -> title -> its curves, each with its name in the legend.
Panels = dict[str, dict[str, list[tuple[str, Curve]]]]


def report(runs: Sequence[str | os.PathLike], out: str | os.PathLike | None = None) -> Path:
    """Writes a PNG, by default `report.png` beside the first run's log, and returns its path."""
    if not 1 <= len(runs) <= MOST_RUNS:
        raise UniterError(f"Give 1 to {MOST_RUNS} runs, not {len(runs)}.")
    logs = list(dict.fromkeys(find_log(Path(run)).absolute() for run in runs))
    path = Path(out or find_log(Path(runs[0])).with_name("report.png"))
    if path.suffix.lower() != ".png":
        raise UniterError(f"The report is a picture. End {path} in .png.")
    curves = dict(zip(_names(logs), map(read_curves, logs), strict=True))
    empty = ", ".join(name for name, own in curves.items() if not own)
    if not any(curves.values()):
        raise UniterError(f"Nothing is logged yet in {empty}. Try again after `log_every` steps.")
    if empty:
        logger.warning("Nothing is logged yet in %s", empty)
    panels = arrange(curves)
    if (count := sum(map(len, panels.values()))) > MOST_PANELS:
        raise UniterError(f"A report holds {MOST_PANELS} panels, not {count}. Use TensorBoard.")
    with atomic(path) as scratch:
        _draw(panels, scratch)
    return path


def arrange(runs: dict[str, list[Curve]]) -> Panels:
    """A panel for each objective and score, shared by all runs and data sets."""
    panels: Panels = {section: defaultdict(list) for section in SECTIONS}
    for run, curves in runs.items():
        sources = {_split(curve)[0] for curve in curves} - {""}
        for curve in curves:
            source, title = _split(curve)
            other = SCORES if curve.kind == "validation" else PROGRESS
            section = LOSSES if title.endswith(" loss") else other
            label = f"{run}: {source}" if source and len(sources) > 1 else run
            panels[section][title].append((label, curve))
    return panels


def _split(curve: Curve) -> tuple[str, str]:
    """The data set and the title: coco/mlm/loss gives "coco" and "mlm loss"."""
    parts = curve.name.split("/")
    return "/".join(parts[:-2]), " ".join(parts[-2:]).replace("_", " ")


def _names(logs: list[Path]) -> list[str]:
    """What tells the runs apart: their paths, less the start that all share."""
    runs = [Path(os.path.normpath(log.parent if log.name == LOG else log)) for log in logs]
    shared = os.path.commonpath([run.parent for run in runs])
    return [str(run.relative_to(shared)) for run in runs]


@rc_context(STYLE | AXES)
def _draw(panels: Panels, path: Path) -> None:
    sheet = Sheet()
    lines = [line for section in panels.values() for panel in section.values() for line in panel]
    labels = list(dict.fromkeys(label for label, _ in lines))
    palette = colormaps["tab10"] if len(labels) <= 10 else colormaps["turbo"].resampled(len(labels))
    colours = {label: palette(number) for number, label in enumerate(labels)}
    last = {label: max(c.steps[-1] for own, c in lines if own == label) for label in labels}

    y = MARGIN
    for number, label in enumerate(labels):
        x, y = MARGIN + number % 2 * WIDTH / 2, MARGIN + number // 2 * 0.26
        sheet.block(x, y + 0.06, 0.25, 0.05, colours[label])
        name = one_line(label[::-1], 36)[::-1]  # paths differ at their ends
        sheet.text(x + 0.35, y, f"{name}, to step {last[label]:,}", 11, weight="bold")
    y += 0.5
    for section in filter(panels.get, SECTIONS):
        sheet.heading(MARGIN, y, section)
        if section == LOSSES:
            key = "line: training    dots: validation"
            sheet.text(MARGIN + WIDTH, y, key, 9, SOFT, ha="right")
        pitch = WIDTH / min(len(panels[section]), COLUMNS)
        for number, (title, own) in enumerate(panels[section].items()):
            x = MARGIN + number % COLUMNS * pitch + TICK_ROOM
            top = y + 0.3 + number // COLUMNS * ROW_HEIGHT
            sheet.text(x, top, one_line(title, 30), 10)
            axes = sheet.axes(x, top + 0.25, pitch - TICK_ROOM - 0.15, ROW_HEIGHT - 0.7)
            for label, curve in own:
                _plot(axes, curve, colours[label], is_beside_training=section == LOSSES)
            _scale(axes, max(last.values()))
        y = top + ROW_HEIGHT + 0.05
    sheet.save(path, y - 0.3)


def _plot(axes: Axes, curve: Curve, colour: Any, is_beside_training: bool) -> None:
    steps, means, lows, highs = thin(curve, MOST_POINTS)
    style: dict[str, Any] = {"marker": "." if len(steps) == 1 else ""}
    if curve.kind == "validation":
        style = {"marker": "o", "markersize": 4.5 if len(steps) <= MOST_DOTS else 2, "zorder": 3}
        style |= {"linestyle": "", "markerfacecolor": "white"} if is_beside_training else {}
    axes.plot(steps, means, color=colour, linewidth=1.3, **style)
    if len(steps) < len(curve.steps):
        axes.fill_between(steps, lows, highs, color=colour, alpha=0.2, linewidth=1)
    if curve.kind == "train" and "/" not in curve.name:
        axes.update_datalim([(steps[0], 0)])


def _scale(axes: Axes, last_step: int) -> None:
    axes.autoscale_view()
    axes.set_xlim(0, 1.03 * max(last_step, 1))
    thousands = EngFormatter(sep="")
    axes.xaxis.set(major_locator=MaxNLocator(6, integer=True, steps=[1, 2, 5]))
    axes.xaxis.set_major_formatter(thousands)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda value, _: thousands(value) if abs(value) >= 1000 else f"{value:.6g}")
    )
