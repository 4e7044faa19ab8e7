"""SIGTERM and SIGUSR1 save and exit with status 75."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from tests.forks import before_each_step, finish, fork_run, on_cpu
from tests.runs import assert_same_run, log_lines, pretrain, start_launcher
from uniter.errors import Stopped
from uniter.files import read_json
from uniter.tasks.pretraining_model import UniterForPreTraining
from uniter.train import pretrain as pretraining
from uniter.train import run as running
from uniter.train import signals
from uniter.train.checkpoints import find_damage, list_checkpoints
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config

SETTINGS = ["model.dropout=0.1", "validate_every=6", "save_every=0"]
TOLERANCE = 1e-5 if torch.cuda.is_available() else 0


@pytest.fixture(scope="module")
def unbroken(small_config, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    assert pretrain(small_config, output, *SETTINGS) == 0
    return output


def saved_steps(output):
    return [int(path.name) for path in list_checkpoints(output / "checkpoints")]


def signal_in_step(step, number, patch=setattr):
    before_each_step(lambda now: now == step and signal.raise_signal(number), patch)


def signal_in_validation(patch=setattr):
    """Signal from within validation, and return a list that collects the scored packs."""
    scored, score = [], UniterForPreTraining.pack_outputs

    def signalling(model, pack):
        signal.raise_signal(signal.SIGTERM)
        scored.append(pack)
        return score(model, pack)

    patch(UniterForPreTraining, "pack_outputs", signalling)
    return scored


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_saves_and_the_run_resumes(small_config, unbroken, tmp_path, monkeypatch, name):
    signal_in_step(4, getattr(signal, name), monkeypatch.setattr)
    assert pretrain(small_config, tmp_path, *SETTINGS) == 75
    assert saved_steps(tmp_path) == [4] and not (tmp_path / "model").exists()
    assert pretrain(small_config, tmp_path, *SETTINGS) == 0
    assert_same_run(tmp_path, unbroken, TOLERANCE)


def test_a_validation_is_cut_short_and_made_up_for(small_config, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        scored = signal_in_validation(patch.setattr)
        assert pretrain(small_config, tmp_path, *SETTINGS) == 75
        assert (len(scored), saved_steps(tmp_path), log_lines(tmp_path, "validation")) == (
            1,
            [6],
            [],
        )
    with monkeypatch.context() as patch:
        signal_in_step(12, signal.SIGTERM, patch.setattr)
        assert pretrain(small_config, tmp_path, *SETTINGS) == 75
        assert saved_steps(tmp_path) == [6, 12]
    assert pretrain(small_config, tmp_path, *SETTINGS) == 0
    assert_same_run(tmp_path, unbroken, TOLERANCE)


@pytest.fixture
def callers_handler():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    yield heard
    signal.signal(signal.SIGTERM, before)


def test_a_python_caller_gets_its_handlers_back(
    small_config, tmp_path, monkeypatch, callers_handler
):
    handlers = [signal.getsignal(number) for number in signals.SIGNALS]
    config = load_config(PretrainConfig, small_config, [f"output={tmp_path}"])
    signal_in_step(2, signal.SIGTERM, monkeypatch.setattr)
    with pytest.raises(Stopped) as stop:
        pretraining.pretrain(config)
    assert (stop.value.code, callers_handler) == (75, [])
    assert [signal.getsignal(number) for number in signals.SIGNALS] == handlers


def test_a_signal_too_late_to_obey_is_passed_on(
    small_config, tmp_path, monkeypatch, callers_handler
):
    settings = ["steps=2", "data.small.validation_split=null"]
    signal_in_step(2, signal.SIGTERM, monkeypatch.setattr)
    assert pretrain(small_config, tmp_path / "command", *settings) == 0
    config = load_config(PretrainConfig, small_config, [f"output={tmp_path}/python", *settings])
    assert pretraining.pretrain(config).is_dir()
    assert callers_handler == [signal.SIGTERM]


def test_a_run_in_another_thread(small_config, tmp_path):
    with ThreadPoolExecutor() as threads:
        assert threads.submit(pretrain, small_config, tmp_path, "steps=1").result() == 0


def signal_in_a_long_start(rank):
    def build(*_):
        if rank == int(os.environ.get("WORLD_SIZE", "1")) - 1:
            signal.raise_signal(signal.SIGUSR1)
        time.sleep(1000)

    pretraining.build_pretraining = build


@on_cpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_during_start_up(small_config, tmp_path, ranks):
    ended = fork_run(
        "pretrain", small_config, tmp_path, ranks=ranks, prepare=signal_in_a_long_start
    )
    assert ended.statuses == [75] * ranks, ended.messages
    assert not list(tmp_path.iterdir())


def signal_with_a_rank_missing(rank):
    if rank == 1:
        os._exit(1)
    signals.JOIN_SECONDS, world = 1, running.World

    def signalled_world(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return world(*arguments)

    running.World = signalled_world


@on_cpu
def test_a_signal_ends_the_wait_for_a_missing_rank(small_config, tmp_path):
    prepare = signal_with_a_rank_missing
    assert fork_run("pretrain", small_config, tmp_path, ranks=2, prepare=prepare).statuses == [
        75,
        1,
    ]


def signal_rank_1(install, rank):
    if rank == 1:
        install()


@on_cpu
def test_a_signal_to_one_rank_stops_both(small_config, tmp_path):
    settings, output = [*SETTINGS, "deepspeed=zero3"], tmp_path / "stopped"
    unbroken = finish("pretrain", small_config, tmp_path / "unbroken", *settings, ranks=2)
    for install, saved in [
        (partial(signal_in_step, 2, signal.SIGUSR1), [3]),
        (signal_in_validation, [3, 6]),
    ]:
        prepare = partial(signal_rank_1, install)
        ended = fork_run("pretrain", small_config, output, *settings, ranks=2, prepare=prepare)
        assert (ended.statuses, saved_steps(output)) == ([75, 75], saved), ended.messages
    assert not log_lines(output, "validation")
    finish("pretrain", small_config, output, *settings, ranks=2)
    assert_same_run(output, unbroken, tolerance=0)


@on_cpu
@pytest.mark.parametrize(("launcher", "stage"), [("deepspeed", 2), ("torchrun", 3)])
@pytest.mark.slow
def test_sigterm_to_a_launcher_with_offload(small_config, tmp_path, launcher, stage):
    settings = [f"output={tmp_path}", "steps=100000", f"deepspeed=zero{stage}-offload"]
    with start_launcher(launcher, "pretrain", small_config, *settings) as process:
        log = tmp_path / "log.jsonl"
        while not (log.exists() and log.stat().st_size):
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)
        target = psutil.Process(process.pid)
        # `deepspeed` itself passes nothing on. Its child is what starts the ranks.
        [target] = target.children() if launcher == "deepspeed" else [target]
        target.terminate()
        _, messages = process.communicate(timeout=200)
    assert process.returncode == 1  # both hide the ranks' 75
    [step] = saved_steps(tmp_path)
    assert f"Stopped by a signal after step {step}" in messages
    assert step == log_lines(tmp_path, "train")[-1]["step"]
    assert find_damage(tmp_path / "checkpoints" / str(step)) is None
    assert read_json(tmp_path / "run.json")["zero_stage"] == stage
