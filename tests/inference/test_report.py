import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.runs import log_lines, pretrain
from uniter.cli.main import main
from uniter.inference.report import LOSSES, PROGRESS, SCORES, Curve, arrange, read_curves, thin


def write_log(folder, lines, tail=""):
    folder.mkdir(parents=True)
    text = "".join(json.dumps({"kind": "train"} | line) + "\n" for line in lines)
    (folder / "log.jsonl").write_text(text + tail)
    return folder / "log.jsonl"


def test_every_number_of_a_real_log_reaches_its_panel(small_config, tmp_path):
    assert pretrain(small_config, tmp_path, "steps=6") == 0
    curves = read_curves(tmp_path / "log.jsonl")
    logged = {
        (curve.kind, curve.name, step): value
        for curve in curves
        for step, value in zip(curve.steps, curve.values, strict=True)
    }
    assert logged == {
        (kind, name, line["step"]): value
        for kind in ("train", "validation")
        for line in log_lines(tmp_path, kind)
        for name, value in line.items()
        if name not in ("step", "kind")
    }
    panels = arrange({"run": curves})
    assert [curve.kind for _, curve in panels[LOSSES]["itm loss"]] == ["train", "validation"]
    assert "mlm accuracy" in panels[SCORES]
    assert {"gradient norm", "learning rate", "tokens per second"} <= set(panels[PROGRESS])


def test_data_sets_share_a_panel_under_their_own_names(tmp_path):
    log = write_log(tmp_path / "a", [{"step": 1, "coco/mlm/loss": 1, "vg/mlm/loss": 2}])
    panel = arrange({"a": read_curves(log)})[LOSSES]["mlm loss"]
    assert [label for label, _ in panel] == ["a: coco", "a: vg"]


def test_a_long_log_that_is_being_written_is_read_to_its_last_whole_line(tmp_path):
    # Far past pyarrow's first block, a column changes its type and another appears.
    lines = [{"step": step, "x": 0} for step in range(40_000)]
    lines += [{"step": 40_000, "x": 0.5, "late": 2}, {"step": 40_001, "x": float("nan")}]
    x, late = read_curves(write_log(tmp_path / "a", lines, '{"step": 40002, "ki'))
    assert (len(x.steps), x.values[-1], late.steps.tolist()) == (40_001, 0.5, [40_000])


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=60), st.integers(1, 20))
def test_thinning_hides_no_spike(values, max_points):
    curve = Curve("train", "x", np.arange(len(values)), np.array(values))
    steps, means, lows, highs = thin(curve, max_points)
    assert len(steps) == min(max_points, len(values)) and (np.diff(steps) > 0).all()
    assert (lows.min(), highs.max()) == (min(values), max(values))
    assert (lows - 1e-6 <= means).all() and (means <= highs + 1e-6).all()


def test_the_command_overlays_runs_without_torch(tmp_path):
    runs = [tmp_path / name / "0" for name in ("$\\no{x$", "b", "waiting")]
    for number, run in enumerate(runs):
        lines = [{"step": step, "a/$\\no{x$/loss": step * number} for step in range(1, 500)]
        write_log(run, lines if number < 2 else [])
    command = [sys.executable, "-X", "importtime", "-m", "uniter", "report", *runs]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "matplotlib" in result.stderr and "torch" not in result.stderr
    assert "Nothing is logged yet in waiting/0" in result.stderr
    below_legend = Image.open(result.stdout.strip()).convert("RGB").crop((0, 150, 400, 400))
    colours = {colour for _, colour in below_legend.getcolors(10**5)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours


@pytest.mark.parametrize(
    ("tail", "arguments", "message"),
    [
        ("", "runs/a", "Nothing is logged yet in a"),
        ("", "runs", "Did you mean runs/a?"),
        ("", "gone", "gone does not exist"),
        ("", "runs/a --out runs/a/log.jsonl", "in .png"),
        ('{"step": 1, "kind": "train"}\n{"step": 2, "ki\n', "runs/a", "Line 2 of"),
        ('{"step": 1, "kind": "train", "x": "high"}\n', "runs/a/log.jsonl", "Line 1 of"),
        ('{"loss": 1}\n', "runs/a", "Line 1 of"),
    ],
)
def test_mistakes_get_a_message(tail, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "runs/a", [], tail)
    assert main(["report", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
