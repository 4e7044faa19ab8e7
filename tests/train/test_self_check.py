"""The self-check passes right kernels and graphs, and a faulty one costs only its own path."""

import json
import os
from types import SimpleNamespace

import pytest
import torch

from tests.pretend_gpu import interpreting
from tests.runs import interrupted_copy, pretrain
from uniter.batch import Capacity
from uniter.files import read_json
from uniter.loading.self_check import MismatchError
from uniter.model.config import UniterConfig
from uniter.train import self_check
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.pretrain import build_pretraining
from uniter.train.self_check import Job, Trial
from uniter.train.self_check.kernels import check_kernels
from uniter.train.self_check.trials import run_trial

faults = pytest.importorskip("tests.train.faults", reason="needs Triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="pretends that a CPU is a GPU")

SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
SIZES |= {"intermediate_size": 128}
TIMES = {"kernels": 3, "kernels+graphs": 1, "eager": 4, "graphs": 2}


@pytest.fixture(autouse=True)
def pretending(monkeypatch, tmp_path):
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "cache"))
    with interpreting():
        faults.pretend(monkeypatch)
        yield


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(SIZES))
    mix = "data.small.mix={mlm: 1, itm: 0, mrfr: 0, mrc: 0, mrc_kl: 0}"
    model = [f"model.preset={tmp_path}/model.json", "model.dropout=0.1", "precision=fp16"]
    return [*model, mix, "steps=2", "examples_per_step=1", "data.small.validation_split=null"]


@pytest.fixture
def run(small_config, settings, tmp_path):
    def run(name, *overrides):
        assert pretrain(small_config, tmp_path / name, *settings, *overrides) == 0
        return read_json(tmp_path / name / "run.json")

    return run


@pytest.fixture
def in_the_child(tmp_path, monkeypatch):
    def plant(fault):
        code = f"from tests.train import faults; faults.in_the_child({fault!r})"
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)

    return plant


@pytest.fixture
def child(monkeypatch):
    """Stand in for the child process, and count its calls."""
    child = SimpleNamespace(calls=0, verdicts={k: {"seconds": v} for k, v in TIMES.items()})

    def run_trials(job):
        child.calls += 1
        return {trial.name: child.verdicts[trial.name] for trial in job.trials(child.verdicts)}

    monkeypatch.setattr(self_check, "_run_trials", run_trials)
    return child


def paths(record):
    return [path for path in ("kernels", "graphs") if record[path]]


@pytest.mark.slow
def test_a_crashing_kernel_costs_only_the_kernels(run, in_the_child, caplog):
    in_the_child("crashing_kernel")
    record = run("out", "kernels=true", "graphs=true")
    assert paths(record) == ["graphs"]
    assert "crashed (Segmentation fault)" in record["not_taken"]["kernels"]
    assert f"without the kernels: {record['not_taken']['kernels']}" in caplog.text


@pytest.mark.slow
def test_a_hanging_graph_costs_only_the_graphs(run, in_the_child):
    in_the_child("hanging_graph")
    record = run("out", "kernels=true")
    assert paths(record) == ["kernels"]
    assert "hung" in record["not_taken"]["graphs"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong_on_the_longest_sequence", "block's output"),
        ("wrong_gradient", "gradient of layer.0.intermediate.bias"),
        ("nan", "IPOT"),
        ("too_much_dropout", "attention's dropout left"),
        ("one_mask_for_ever", "in two draws"),
        ("another_mask_in_the_norms_backward", "another mask"),
        ("another_mask_in_attentions_backward", "attention's gradient under dropout"),
        ("no_weight_decay", "AdamW"),
    ],
)
def test_a_wrong_kernel_is_found(monkeypatch, fault, message):
    getattr(faults, fault)(monkeypatch)
    capacity = Capacity(32, 32, 32, 4, longest_text=9, longest_regions=11)
    with pytest.raises(MismatchError, match=message):
        check_kernels(UniterConfig(**SIZES), capacity, torch.device("cpu"), torch.float16)


def test_a_graph_that_ignores_new_batches_is_found(small_config, settings, monkeypatch):
    config, world = (
        load_config(PretrainConfig, small_config, ["output=x", *settings]),
        World("fp32"),
    )
    model, _, task = build_pretraining(config, world)
    steps = [task.step(number) for number in range(2)]
    job = Job(world, model, ["graphs"], steps[0].packs[0].batch.layout.capacity, steps)
    assert run_trial(job, Trial(graphs=True)) > 0
    faults.stale_graph(monkeypatch)
    with pytest.raises(MismatchError, match=r"replayed step's .* was off"):
        run_trial(job, Trial(graphs=True))


def test_the_fastest_is_taken_unless_the_config_says_otherwise(run, child):
    child.verdicts["graphs"] = {"seconds": 0.5}
    record = run("auto")
    assert paths(record) == ["graphs"] and "no faster" in record["not_taken"]["kernels"]
    assert paths(run("insisted", "kernels=true")) == ["kernels", "graphs"]
    assert paths(run("forbidden", "graphs=false")) == ["kernels"]


def test_a_verdict_is_cached_by_shape_but_a_crash_is_tried_again_later(run, child, tmp_path):
    child.verdicts["kernels"] = {"failure": "it crashed", "is_final": False}
    for name in "first", "at once":
        assert paths(run(name)) == ["graphs"]
    assert child.calls == 1

    child.verdicts["kernels"] = {"failure": "it was off"}
    for name in "later", "much later":
        for file in tmp_path.glob("cache/**/*verdicts.json"):
            os.utime(file, (0, 0))
        assert "it was off" in run(name)["not_taken"]["kernels"]
    assert child.calls == 2
    run("larger", "examples_per_step=5")
    assert child.calls == 3


def test_a_resumed_run_keeps_its_paths_while_they_pass(run, child, tmp_path, monkeypatch):
    assert paths(run("first", "graphs=false", "save_every=1")) == ["kernels"]
    interrupted_copy(tmp_path / "first", tmp_path / "resumed", step=1)
    assert paths(run("resumed")) == ["kernels"]

    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "another machine"))
    child.verdicts["kernels"] = {"failure": "it was off"}
    interrupted_copy(tmp_path / "first", tmp_path / "moved", step=1)
    assert paths(run("moved")) == ["graphs"]


def test_one_ranks_failure_or_slowness_decides_for_all(run, child, monkeypatch):
    def gather(self, value):
        is_verdicts = isinstance(value, dict) and "eager" in value
        return [value, value | other] if is_verdicts else [value]

    monkeypatch.setattr(World, "gather", gather)
    other = {"kernels+graphs": {"failure": "it was off"}, "graphs": {"seconds": 9}}
    assert paths(run("out")) == ["kernels"]


def test_a_model_that_cannot_be_copied_trains_without_them(run, monkeypatch):
    def dump(job, file):
        raise TypeError("cannot pickle a lock")

    monkeypatch.setattr(self_check.cloudpickle, "dump", dump)
    record = run("out")
    assert paths(record) == [] and "cannot pickle a lock" in record["not_taken"]["graphs"]
