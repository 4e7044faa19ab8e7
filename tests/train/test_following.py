"""A run's length in epochs, and those who follow it: trackers and a callback."""

import json
import sys
from functools import partial

import pytest
import torch
import yaml
from accelerate import tracking
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import runs
from tests.forks import finish, on_cpu
from tests.runs import assert_same_run, interrupted_copy, log_lines, weights
from uniter.cli.main import main
from uniter.data.examples import ExampleTable
from uniter.files import read_json
from uniter.train import pretrain
from uniter.train.config import FinetuneConfig, PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine.trackers import open_trackers
from uniter.train.finetune import finetune


@on_cpu
@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_epochs_are_the_steps_that_draw_as_many_examples(
    command, small_config, problems, tmp_path, capsys
):
    config = small_config if command == "pretrain" else problems.config("vqa")
    data = yaml.safe_load(config.read_text())["data"]
    rows = len(ExampleTable(data.get("small", data)["examples"]).rows("train"))
    settings = [f"examples_per_step={rows // 2 + 1}", "save_every=1", "log_every=1"]
    train = partial(getattr(runs, command), config)
    counted, given = tmp_path / "counted", tmp_path / "given"
    assert train(counted, "epochs=1.5", *settings) == 0
    assert train(given, "steps=3", *settings) == 0
    assert_same_run(counted, given, tolerance=0)
    resumed = interrupted_copy(counted, tmp_path / "resumed", step=2)
    assert train(resumed, "epochs=2", *settings) == 1
    assert "epochs: 1.5 there, 2.0 here" in capsys.readouterr().err
    assert train(resumed, "epochs=1.5", *settings) == 0
    assert_same_run(resumed, given, tolerance=0)
    main(["check", str(config), f"output={given}", "epochs=1.5", *settings, "--json"])
    assert json.loads(capsys.readouterr().out)["run"]["steps"] == 3


def tracked(run, tag):
    events = EventAccumulator(str(run / "trackers" / "uniter")).Reload().Scalars(tag)
    return {event.step: event.value for event in events}


def test_a_tracker_gets_the_log_and_may_join_a_resumed_run(problems, tmp_path):
    config, settings = problems.config("vqa"), ["steps=3", "log_every=1", "save_every=1"]
    first = tmp_path / "first"
    assert runs.finetune(config, first, *settings) == 0
    run = interrupted_copy(first, tmp_path / "resumed", step=2)
    assert runs.finetune(config, run, *settings, "report_to=tensorboard") == 0
    for kind, name in ("train", "gradient_norm"), ("validation", "vqa/accuracy"):
        assert tracked(run, f"{kind}/{name}") == pytest.approx({3: log_lines(run, kind)[-1][name]})
    assert read_json(run / "run.json")["run_id"] == read_json(first / "run.json")["run_id"]
    [stored] = run.glob("trackers/uniter/*/hparams.yml")
    assert yaml.safe_load(stored.read_text())["optimizer.learning_rate"] == 3e-3


def test_a_tracker_that_cannot_work_is_refused_before_the_data_is_read(
    small_config, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(tracking, "_available_trackers", [])
    for name, message in ("wanb", "no tracker 'wanb'. Use "), ("wandb", "`pip install wandb`"):
        settings = [f"report_to={name}", "data.small.examples=absent"]
        assert runs.pretrain(small_config, tmp_path / "run", *settings) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_no_credentials_reach_a_tracker(small_config, tmp_path, monkeypatch):
    seen = []

    class Recorder(tracking.GeneralTracker):
        requires_logging_directory = False

        def __init__(self, project):
            seen.extend(sys.argv)

        def store_init_configuration(self, values):
            seen.extend(map(str, values.values()))

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "recorder", Recorder)
    url = "https://me:secret@127.0.0.1/store?token=secret"
    settings = [f"output={tmp_path}", "report_to=recorder", f"data.small.features={url}"]
    monkeypatch.setattr(sys, "argv", settings)
    with open_trackers(load_config(PretrainConfig, small_config, settings), "id", 0):
        assert sys.argv == settings
    assert str(seen).count("https://127.0.0.1/store") == 2 and "secret" not in str(seen)


@pytest.mark.parametrize(("kind", "step"), [("train", 3), ("validation", 2)])
def test_a_callback_sees_the_log_and_ends_the_run(problems, tmp_path, kind, step):
    lines = []

    def callback(line):
        lines.append(line)
        return (line["kind"], line["step"]) == (kind, step) or "something by chance"

    settings = [f"output={tmp_path}", "log_every=1", "validate_every=2"]
    model = finetune(load_config(FinetuneConfig, problems.config("vqa"), settings), callback)
    assert lines == list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    assert (lines[-1]["kind"], lines[-1]["step"]) == ("validation", step)
    best = max(log_lines(tmp_path, "validation"), key=lambda line: line["vqa/accuracy"])
    assert read_json(model / "training.json")["step"] == best["step"]


def end_after_two_steps(rank):
    def callback(line):
        assert rank == 0
        return line["step"] == 2

    pretrain.pretrain = partial(pretrain.pretrain, callback=callback)


@on_cpu
def test_a_callback_ends_all_ranks_and_one_reports(small_config, tmp_path):
    settings = ["deepspeed=zero3", "save_every=1", "report_to=tensorboard"]
    finish("pretrain", small_config, tmp_path, *settings, ranks=2, prepare=end_after_two_steps)
    assert read_json(tmp_path / "model" / "training.json") == {"step": 2}
    last = load_file(tmp_path / "checkpoints" / "2" / "model.safetensors")
    torch.testing.assert_close(weights(tmp_path), last, rtol=0, atol=0)
    assert list(tracked(tmp_path, "train/gradient_norm")) == [1, 2]
    assert len(list(tmp_path.glob("trackers/uniter/events.*"))) == 1
