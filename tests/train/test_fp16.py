"""Loss scaling over a whole run, and across a resume."""

from itertools import pairwise

import pytest
import torch

from tests.forks import before_each_step, finish, on_cpu
from tests.runs import assert_same_run, interrupted_copy, log_lines, pretrain
from uniter.files import read_json
from uniter.tasks.pretraining_model import UniterForPreTraining
from uniter.train.engine import base, zero

SETTINGS = ["precision=fp16", "save_every=1", "keep_checkpoints=12"]
WINDOW = 3


def scales(output):
    states = (read_json(output / "checkpoints" / str(n) / "state.json") for n in range(1, 13))
    return [state["loss_scale"] for state in states]


def assert_scale_moved_both_ways(output):
    ratios = [after / before for before, after in pairwise(scales(output))]
    assert {0.5, 2} <= set(ratios), scales(output)
    assert any(line["skipped_steps"] for line in log_lines(output, "train"))


@on_cpu
def test_the_scale_resumes_exactly(small_config, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "GROWTH_INTERVAL", WINDOW)
    run = tmp_path / "run"
    assert pretrain(small_config, run, *SETTINGS) == 0
    assert_scale_moved_both_ways(run)
    for step in (4, 5):
        resumed = interrupted_copy(run, tmp_path / str(step), step)
        assert pretrain(small_config, resumed, *SETTINGS) == 0
        assert scales(resumed) == scales(run)
        assert_same_run(resumed, run, tolerance=0)


def test_a_gradient_that_no_scale_cures_is_an_error(small_config, tmp_path, monkeypatch, capsys):
    losses, steps = UniterForPreTraining.pack_losses, []

    def spoilt(model, pack):
        return {name: value + (value - value).sqrt() for name, value in losses(model, pack).items()}

    monkeypatch.setattr(UniterForPreTraining, "pack_losses", spoilt)
    before_each_step(steps.append, monkeypatch.setattr)
    assert pretrain(small_config, tmp_path, "precision=fp16", "steps=500", "log_every=500") == 1
    assert "Step 17, on small, gave" in capsys.readouterr().err
    assert steps[-1] == 100, "noticed without waiting for a log line"


def allow_fp16(rank):
    """DeepSpeed asks for a CPU with fp16 instructions, but torch can do without."""
    zero.deepspeed.get_accelerator().is_fp16_supported = lambda: True
    base.GROWTH_INTERVAL = WINDOW


@on_cpu
@pytest.mark.parametrize("stage", [1, 3])
def test_under_deepspeed(small_config, tmp_path, stage):
    settings = [*SETTINGS, f"deepspeed=zero{stage}", "optimizer.learning_rate=1e-6"]
    run = finish("pretrain", small_config, tmp_path / "run", *settings, ranks=2, prepare=allow_fp16)
    assert_scale_moved_both_ways(run)

    assert pretrain(small_config, tmp_path / "fp32", *settings, "precision=fp32") == 0
    pairs = zip(log_lines(run, "train"), log_lines(tmp_path / "fp32", "train"), strict=True)
    norms = [(a["gradient_norm"], b["gradient_norm"]) for a, b in pairs if not a["skipped_steps"]]
    torch.testing.assert_close(*zip(*norms, strict=True), rtol=0.02, atol=0)

    states = {n: read_json(run / "checkpoints" / str(n) / "state.json") for n in range(1, 12)}
    step = max(n for n, state in states.items() if state["good_steps"] == WINDOW - 1)
    resumed = interrupted_copy(run, tmp_path / "resumed", step)
    finish("pretrain", small_config, resumed, *settings, ranks=2, prepare=allow_fp16)
    assert scales(resumed) == scales(run)
    assert_same_run(resumed, run, tolerance=0)
