"""Draws the curves in the `log.jsonl` of one or more runs as one picture, without torch."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from uniter.errors import UniterError
from uniter.files import atomic
from uniter.inference.canvas import FAINT, MARGIN, SOFT, STYLE, WIDTH, Canvas, one_line

logger = logging.getLogger(__name__)

LOG = "log.jsonl"
REQUIRED_FIELDS = pa.schema({"step": pa.int64(), "kind": pa.string()})
SECTIONS = LOSSES, SCORES, PROGRESS = "Losses", "Validation scores", "Optimiser and speed"
MAX_POINTS, MAX_DOTS, MAX_PANELS, MAX_RUNS = 300, 40, 200, 100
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


class Curve(NamedTuple):
    """One logged quantity, of the kind "train" or "validation", with finite values [points]."""

    kind: str
    name: str
    steps: np.ndarray
    values: np.ndarray


# Section -> title -> its curves, each with its name in the legend.
Panels = dict[str, dict[str, list[tuple[str, Curve]]]]


def report(runs: Sequence[str | os.PathLike], out: str | os.PathLike | None = None) -> Path:
    """Write a PNG, by default `report.png` beside the first run's log, and return its path."""
    if not 1 <= len(runs) <= MAX_RUNS:
        raise UniterError(f"Give 1 to {MAX_RUNS} runs, not {len(runs)}.")
    logs = list(dict.fromkeys(find_log(Path(run)).absolute() for run in runs))
    path = Path(out or find_log(Path(runs[0])).with_name("report.png"))
    if path.suffix.lower() != ".png":
        raise UniterError(f"The report is a picture. End {path} in .png.")
    curves = dict(zip(_names(logs), map(read_curves, logs), strict=True))
    empty = ", ".join(name for name in curves if not curves[name])
    if not any(curves.values()):
        raise UniterError(f"Nothing is logged yet in {empty}. Try again after `log_every` steps.")
    if empty:
        logger.warning("Nothing is logged yet in %s", empty)
    panels = arrange(curves)
    if (count := sum(map(len, panels.values()))) > MAX_PANELS:
        raise UniterError(f"A report holds {MAX_PANELS} panels, not {count}. Use TensorBoard.")
    with atomic(path) as scratch:
        _draw(panels, scratch)
    return path


def arrange(runs: dict[str, list[Curve]]) -> Panels:
    """Give each objective and score one panel, which all runs and data sets share."""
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
    """Return a curve's data set and title: coco/mlm/loss gives "coco" and "mlm loss"."""
    parts = curve.name.split("/")
    return "/".join(parts[:-2]), " ".join(parts[-2:]).replace("_", " ")


def _names(logs: list[Path]) -> list[str]:
    """Name the runs by their paths, without the start that all share."""
    runs = [Path(os.path.normpath(log.parent if log.name == LOG else log)) for log in logs]
    shared = os.path.commonpath([run.parent for run in runs])
    return [str(run.relative_to(shared)) for run in runs]


@rc_context(STYLE | AXES)
def _draw(panels: Panels, path: Path) -> None:
    canvas = Canvas()
    lines = [line for section in panels.values() for panel in section.values() for line in panel]
    labels = list(dict.fromkeys(label for label, _ in lines))
    palette = colormaps["tab10"] if len(labels) <= 10 else colormaps["turbo"].resampled(len(labels))
    colours = {label: palette(number) for number, label in enumerate(labels)}
    last = {label: max(c.steps[-1] for name, c in lines if name == label) for label in labels}

    y = MARGIN
    for number, label in enumerate(labels):
        x, y = MARGIN + number % 2 * WIDTH / 2, MARGIN + number // 2 * 0.26
        canvas.block(x, y + 0.06, 0.25, 0.05, colours[label])
        name = one_line(label[::-1], 36)[::-1]  # paths differ at their ends
        canvas.text(x + 0.35, y, f"{name}, to step {last[label]:,}", 11, weight="bold")
    y += 0.5
    for section in filter(panels.get, SECTIONS):
        canvas.heading(MARGIN, y, section)
        if section == LOSSES:
            key = "line: training    dots: validation"
            canvas.text(MARGIN + WIDTH, y, key, 9, SOFT, ha="right")
        pitch = WIDTH / min(len(panels[section]), COLUMNS)
        for number, (title, panel) in enumerate(panels[section].items()):
            x = MARGIN + number % COLUMNS * pitch + TICK_ROOM
            top = y + 0.3 + number // COLUMNS * ROW_HEIGHT
            canvas.text(x, top, one_line(title, 30), 10)
            axes = canvas.axes(x, top + 0.25, pitch - TICK_ROOM - 0.15, ROW_HEIGHT - 0.7)
            for label, curve in panel:
                _plot(axes, curve, colours[label], is_beside_training=section == LOSSES)
            _scale(axes, max(last.values()))
        y = top + ROW_HEIGHT + 0.05
    canvas.save(path, y - 0.3)


def _plot(axes: Axes, curve: Curve, colour: Any, is_beside_training: bool) -> None:
    steps, means, lows, highs = thin(curve, MAX_POINTS)
    style: dict[str, Any] = {"marker": "." if len(steps) == 1 else ""}
    if curve.kind == "validation":
        style = {"marker": "o", "markersize": 4.5 if len(steps) <= MAX_DOTS else 2, "zorder": 3}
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


def find_log(run: Path) -> Path:
    """Return a run's log, from its folder or from the log itself."""
    path = run / LOG if run.is_dir() else run
    if not path.is_file():
        inside = sorted(log.parent for log in run.glob(f"*/{LOG}"))
        remedy = f"Did you mean {inside[0]}?" if inside else "Name a run's `output` folder."
        raise UniterError(f"{path} does not exist. {remedy}")
    return path


def read_curves(path: Path) -> list[Curve]:
    """Read a log's curves. A last line without its end is still being written, and is skipped."""
    data = path.read_bytes()
    for constant in (b"NaN", b"Infinity", b"-Infinity"):  # Python writes them, but JSON has none
        data = data.replace(b'": ' + constant, b'": null')
    whole = pa.py_buffer(data).slice(0, data.rfind(b"\n") + 1)
    if not whole.size:
        return []
    try:
        options = pyarrow.json.ParseOptions(explicit_schema=REQUIRED_FIELDS)
        table = pyarrow.json.read_json(pa.BufferReader(whole), parse_options=options)
        if table["step"].null_count or table["kind"].null_count:
            raise ValueError("a line has no step or no kind")
        curves = []
        for kind in pc.unique(table["kind"]).to_pylist():
            rows = np.asarray(pc.equal(table["kind"], kind))
            steps = table["step"].to_numpy()[rows]
            for name in table.column_names[len(REQUIRED_FIELDS) :]:
                values = table[name].cast(pa.float64(), safe=False).to_numpy()[rows]
                if (is_finite := np.isfinite(values)).any():
                    curves.append(Curve(kind, name, steps[is_finite], values[is_finite]))
    except (ValueError, pa.ArrowException) as error:
        lines = enumerate(whole.to_pybytes().splitlines(), 1)
        number = next((n for n, line in lines if line.strip() and not _is_entry(line)), None)
        place = f"Line {number} of {path}" if number else f"{path} ({error})"
        raise UniterError(
            f"{place} does not hold a step, a kind and numbers. Remove or repair it."
        ) from error
    return curves


def _is_entry(line: bytes) -> bool:
    try:
        fields = json.loads(line)
    except ValueError:
        return False
    return (
        isinstance(fields, dict)
        and isinstance(fields.pop("kind", None), str)
        and isinstance(fields.get("step"), int)
        and all(isinstance(value, int | float | None) for value in fields.values())
    )


def thin(curve: Curve, max_points: int) -> tuple[np.ndarray, ...]:
    """Group neighbouring points. Return each group's mean step, and mean, low and high value."""
    count = len(curve.steps)
    starts = np.linspace(0, count, min(max_points, count), endpoint=False).astype(np.int64)
    sizes = np.diff(starts, append=count)
    steps, means = (np.add.reduceat(axis, starts) / sizes for axis in (curve.steps, curve.values))
    lows, highs = (how.reduceat(curve.values, starts) for how in (np.minimum, np.maximum))
    return steps, means, lows, highs
