"""Each way in which a run can fail, provoked."""

import json
import os
import resource
import shutil
import time
from functools import partial

import pytest
import torch

from tests.forks import before_each_step, fork_run, on_cpu
from tests.runs import (
    assert_same_run,
    finetune,
    interrupted_copy,
    launch,
    pretrain,
)
from uniter.data.examples import ExampleTable
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.files import read_json, write_json
from uniter.tasks.pretraining_model import UniterForPreTraining
from uniter.train import loop
from uniter.train.engine import Engine

SETTINGS = ["model.dropout=0.1", "save_every=3", "keep_checkpoints=3"]
TOLERANCE = 1e-5 if torch.cuda.is_available() else 0


@pytest.fixture(scope="module")
def run(small_config, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    assert pretrain(small_config, output, *SETTINGS) == 0
    return output


@pytest.fixture
def stopped(run, tmp_path):
    """Return an interrupted run that has the checkpoints 6 and 9."""
    return interrupted_copy(run, tmp_path / "stopped", step=9)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def change_state(checkpoint, **fields):
    write_json(checkpoint / "state.json", read_json(checkpoint / "state.json") | fields)


DAMAGE = {
    "model.safetensors": flip_a_bit,
    "optimizer.safetensors": lambda path: os.truncate(path, 100),
    "config.json": os.remove,
    "state.json": lambda path: change_state(path.parent, updates=8),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(small_config, run, stopped, capsys, name):
    DAMAGE[name](stopped / "checkpoints" / "9" / name)
    assert pretrain(small_config, stopped, *SETTINGS) == 0
    assert f"9/{name} is missing, cut off or damaged" in capsys.readouterr().err
    assert names_in(stopped / "checkpoints") == ["12", "6", "9", "9.damaged-1"]
    assert_same_run(stopped, run, TOLERANCE)


def test_a_run_never_starts_over_when_all_checkpoints_are_damaged(small_config, stopped, capsys):
    os.truncate(stopped / "checkpoints" / "9" / "state.json", 100)
    (stopped / "checkpoints" / "6" / "state.json").write_text("[]")
    before = files_in(stopped)
    assert pretrain(small_config, stopped, *SETTINGS) == 1
    message = capsys.readouterr().err
    assert all(part in message for part in ("No checkpoint", "6/state.json", "9/state.json"))
    assert files_in(stopped) == before


def test_a_newer_format_is_not_damage(small_config, stopped, capsys):
    change_state(stopped / "checkpoints" / "9", format_version=2)
    before = files_in(stopped)
    assert pretrain(small_config, stopped, *SETTINGS) == 1
    assert "Upgrade uniter" in capsys.readouterr().err
    assert files_in(stopped) == before


def test_damaged_best_weights_are_not_published(problems, tmp_path, monkeypatch, capsys):
    def damage(number):
        if number == 2:
            flip_a_bit(tmp_path / "best" / "1" / "model.safetensors")

    before_each_step(damage, monkeypatch.setattr)
    settings = ["steps=2", "validate_every=1", "optimizer.learning_rate=1e-12"]
    assert finetune(problems.config("vqa"), tmp_path, *settings) == 1
    assert "best/1/model.safetensors is missing, cut off or damaged" in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


def spoil_step_5(what, patch=setattr, spoils=True):
    """Spoil the step's loss or its gradient, and fail the run if that step changes any state."""
    now, losses, step = [], UniterForPreTraining.pack_losses, Engine.step

    def spoilt_losses(model, pack):
        values = losses(model, pack)
        if spoils and now[-1] == 5:
            # The root of 0 is finite, and its gradient is not.
            bad = {"loss": lambda v: v + torch.inf, "gradient": lambda v: v + (v - v).sqrt()}[what]
            return {name: bad(value) for name, value in values.items()}
        return values

    def checked_step(engine, *arguments):
        before = vars(engine.state()) if now[-1] == 5 else None
        report = step(engine, *arguments)
        if before:
            torch.testing.assert_close(vars(engine.state()), before, rtol=0, atol=0)
        return report

    before_each_step(now.append, patch)
    patch(UniterForPreTraining, "pack_losses", spoilt_losses)
    patch(Engine, "step", checked_step)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_step_that_is_not_finite(small_config, tmp_path, monkeypatch, capsys, what, precision):
    spoil_step_5(what, monkeypatch.setattr)
    settings = [f"precision={precision}", "save_every=3", "log_every=50"]
    assert pretrain(small_config, tmp_path, *settings) == 1
    assert "Step 5, on small, gave a loss or gradient that is not" in capsys.readouterr().err
    assert names_in(tmp_path / "checkpoints") == ["3"]


def spoil_rank_1(what, rank):
    spoil_step_5(what, spoils=rank == 1)


@on_cpu
@pytest.mark.parametrize(
    ("stage", "precision", "what"),
    [
        ("1", "fp32", "gradient"),
        ("2", "fp32", "loss"),
        ("3", "fp32", "gradient"),
        ("1", "bf16", "loss"),
        ("2-offload", "bf16", "gradient"),
        ("3-offload", "bf16", "loss"),
    ],
)
def test_a_step_that_is_not_finite_on_one_rank(small_config, tmp_path, stage, precision, what):
    settings = [f"precision={precision}", f"deepspeed=zero{stage}", "save_every=3"]
    prepare = partial(spoil_rank_1, what)
    ended = fork_run("pretrain", small_config, tmp_path, *settings, ranks=2, prepare=prepare)
    assert ended.statuses == [1, 1]
    assert "Step 5, on small, gave" in "".join(ended.messages), ended.messages
    assert names_in(tmp_path / "checkpoints") == ["3"]


def test_the_error_names_the_examples(problems, tmp_path, monkeypatch, capsys):
    config, store = problems.config("vqa"), FeatureStore(problems.folder / "features")
    bad, pack = torch.tensor(store[8].features[0]), Engine._call

    def overflow_on_image_8(engine, method, batch):
        features = batch.batch.region_features
        features[(features.cpu() == bad).all(1)] = torch.inf
        return pack(engine, method, batch)

    monkeypatch.setattr(Engine, "_call", overflow_on_image_8)
    assert finetune(config, tmp_path, "examples_per_step=12") == 1
    listed = [json.loads(line) for line in (tmp_path / "not-finite.jsonl").read_text().splitlines()]
    assert len(listed) == 12 and ["8.jpg"] in [line["images"] for line in listed]
    table = ExampleTable(problems.folder / "vqa")
    rows = table.rows(["train"])
    images = dict(zip(*(table.column(c, rows).to_pylist() for c in ("id", "images")), strict=True))
    assert all(images[line["id"]] == line["images"] for line in listed)
    message = capsys.readouterr().err
    assert f"Step {listed[0]['step']}, on train" in message
    assert f"examples are {listed[0]['id']!r}, " in message and "and 4 more" in message


def fail_while_the_other_waits(error, rank):
    """Rank 0 waits as under NCCL, where a collective never learns that its peer has gone."""

    def at_step(number):
        if number == 2 and rank == 1:
            raise error
        time.sleep(1000 * (number == 2))

    before_each_step(at_step)


@on_cpu
def test_an_error_ends_a_rank_that_is_waiting(small_config, tmp_path):
    prepare = partial(fail_while_the_other_waits, UniterError("Out of luck."))
    statuses, messages = fork_run("pretrain", small_config, tmp_path, ranks=2, prepare=prepare)
    assert statuses == [1, 1]
    assert "rank 1: Out of luck." in messages[1] and "Another rank has failed" in messages[0]


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun"])
def test_an_error_on_one_rank_under_a_launcher(small_config, tmp_path, launcher):
    """Only rank 0 saves, so only it meets the file that is in the way."""
    (tmp_path / "checkpoints").touch()
    result = launch(
        "pretrain", small_config, f"output={tmp_path}", "save_every=2", launcher=launcher
    )
    assert result.returncode == 1
    assert f"rank 0: [Errno 17] File exists: '{tmp_path}/checkpoints'" in result.stderr


def limit_file_size(step, size, rank):
    """Writes past the limit fail as they do on a full disk, in whatever library."""

    def limit(number):
        if number == step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    before_each_step(limit)


@on_cpu
@pytest.mark.parametrize("name", ["log.jsonl", "model.safetensors", "optimizer.safetensors"])
def test_a_full_disk_loses_nothing(small_config, run, stopped, name):
    saved = files_in(stopped / "checkpoints")
    size = next(run.rglob(name)).stat().st_size - 1000
    prepare = partial(limit_file_size, 10, size)
    [status], [message] = fork_run("pretrain", small_config, stopped, *SETTINGS, prepare=prepare)
    assert status == 1 and "Traceback" not in message
    assert "no room" in message and f"resumes from {stopped}/checkpoints/9" in message
    assert files_in(stopped / "checkpoints") == saved
    assert pretrain(small_config, stopped, *SETTINGS) == 0
    assert_same_run(stopped, run)


def test_a_full_disk_under_tensorboard(small_config, tmp_path, monkeypatch, capsys):
    def fill(number):
        [events] = (tmp_path / "tensorboard").iterdir()
        events.unlink()
        events.symlink_to("/dev/full")

    before_each_step(fill, monkeypatch.setattr)
    assert pretrain(small_config, tmp_path) == 1
    message = capsys.readouterr().err
    assert "no room" in message and "No space left on device" in message


def test_a_second_run_leaves_the_first_alone(small_config, run, tmp_path, monkeypatch):
    second = []

    def start_another(number):
        if number == 5:
            before = files_in(tmp_path)
            second.append(fork_run("pretrain", small_config, tmp_path, *SETTINGS))
            assert files_in(tmp_path) == before

    before_each_step(start_another, monkeypatch.setattr)
    assert pretrain(small_config, tmp_path, *SETTINGS) == 0
    [([status], [message])] = second
    assert status == 1 and "Another run is using" in message
    assert_same_run(tmp_path, run, TOLERANCE)


def test_a_run_that_took_the_folder_meanwhile(small_config, run, tmp_path, monkeypatch, capsys):
    def late_train(*arguments):
        shutil.copytree(run, tmp_path, dirs_exist_ok=True)
        loop.train(*arguments)

    monkeypatch.setattr("uniter.train.run.train", late_train)
    assert pretrain(small_config, tmp_path, *SETTINGS, "seed=2") == 1
    assert "seed: 1 there, 2 here" in capsys.readouterr().err
    assert (tmp_path / "log.jsonl").read_text() == (run / "log.jsonl").read_text()


def test_offload_to_nvme_is_refused(small_config, tmp_path, capsys):
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme"}}
    write_json(tmp_path / "zero.json", {"zero_optimization": zero})
    assert pretrain(small_config, tmp_path / "run", f"deepspeed={tmp_path}/zero.json") == 1
    assert 'offload_optimizer.device to "cpu"' in capsys.readouterr().err
