"""Recorded steps and fused kernels train as the plain path does."""

import copy

import numpy as np
import pytest
import torch

from tests.pretend_gpu import Traces, attention_from_offsets
from tests.runs import log_lines, pretrain
from tests.tasks.test_one_pass import EVERYTHING, ONE_PASS, SAMPLED
from uniter.batch import Layout, map_tensors, tensors_of
from uniter.files import read_json
from uniter.train.config import FinetuneConfig, PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World, build_engine
from uniter.train.engine.capture import GraphedFunction
from uniter.train.finetune import build_finetuning
from uniter.train.pretrain import build_pretraining


def assert_replays_train_alike(model, task, config, steps, patch):
    world = World("fp32")
    model.uniter.encoder.is_compiled = True  # so that a CPU keeps the padding, as a GPU does
    plain, recorded = (build_engine(world, copy.deepcopy(model), config.optimizer) for _ in "ab")
    recorder = Traces([group.gradient for group in recorded._flat_groups])
    patch.setattr("uniter.train.engine.base.CudaGraphs", lambda device: recorder)
    recorded.use_graphs()
    for number in range(steps):
        step, reports = task.step(number), []
        step = step.then(plain.runner) if step.then else step
        for engine in plain, recorded:
            torch.manual_seed(number)
            reports.append(tuple(engine.step(step, 1e-3)))
        torch.testing.assert_close(*reports)
    torch.testing.assert_close(plain.weights(), recorded.weights())
    assert recorder.replays > recorder.recordings > 0


@pytest.fixture
def like_a_gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("real graphs are tested here instead")
    monkeypatch.setattr("uniter.model.encoder.prepare_attention", attention_from_offsets)


@pytest.mark.parametrize("recipe", [["steps=16"], ["steps=4", *ONE_PASS, EVERYTHING, SAMPLED]])
def test_every_objective_can_be_recorded(small_config, like_a_gpu, monkeypatch, recipe):
    overrides = ["output=unused", "model.dropout=0.1", *recipe]
    config = load_config(PretrainConfig, small_config, overrides)
    model, _, task = build_pretraining(config, World("fp32"))
    assert_replays_train_alike(model, task, config, config.steps, monkeypatch)


@pytest.mark.parametrize(
    "case",
    [
        "vqa tokens_per_pack=30",
        "nlvr2",
        "vcr",
        "referring",
        "retrieval task.contrastive=true task.group=4",
        "classification fusion.name=gmu",
    ],
)
def test_finetuning_can_be_recorded(problems, like_a_gpu, monkeypatch, case):
    name, *overrides = case.split()
    overrides += ["output=unused", "examples_per_step=8"]
    config = load_config(FinetuneConfig, problems.config(name), overrides)
    model, _, task = build_finetuning(config, World("fp32"))
    assert_replays_train_alike(model, task, config, 4, monkeypatch)


def test_a_recording_cannot_read_what_only_the_host_knows():
    layout = Layout.of(np.array([2, 3]), np.array([1, 1]))
    peek = GraphedFunction(lambda layout: layout.starts + layout.segments.real, Traces())
    peek(layout)
    with pytest.raises(TypeError, match="NoneType"):
        peek(layout)


def test_a_replay_takes_new_values_and_another_shape_gets_its_own_recording():
    recorder = Traces()
    doubled = GraphedFunction(lambda value: [2 * t for t in tensors_of(value)], recorder)
    small, large = (Layout.of(np.array(n), np.array(n)) for n in ([2, 3], [2, 3, 4]))
    other = map_tensors(lambda tensor: tensor + 1, small)
    for layout in small, large, small, other, large, small:
        torch.testing.assert_close(doubled(layout), [2 * t for t in tensors_of(layout)])
    assert (recorder.recordings, recorder.replays) == (2, 4)


@pytest.mark.parametrize(("has_room", "recordings"), [(True, 1), (False, 2)])
def test_a_new_signature_drops_the_recordings_only_for_want_of_memory(has_room, recordings):
    recorder = Traces()
    recorder.room = has_room
    doubled = GraphedFunction(lambda values: 2 * values, recorder)
    for size in 2, 2, 3, 2:
        assert doubled(torch.ones(size)).tolist() == [2] * size
    assert recorder.recordings == recordings


def test_the_log_says_when_a_path_cannot_be_taken(small_config, tmp_path, caplog):
    assert pretrain(small_config, tmp_path, "steps=1", "kernels=true", "graphs=true") == 0
    assert "without the kernels: they need" in caplog.text
    assert "without the graphs: they need" in caplog.text
    assert "grouped attention and eager blocks" in caplog.text
    record = read_json(tmp_path / "run.json")
    assert (record["kernels"], record["graphs"]) == (False, False)
    assert "Ampere" in record["not_taken"]["kernels"]


@pytest.fixture(scope="module")
def on_gpu(small_config, tmp_path_factory):
    """Return a function that trains for 300 steps in bf16, with heads that the kernels take."""
    folder = tmp_path_factory.mktemp("paths")
    (folder / "model.json").write_text(
        '{"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}'
    )

    def run(*overrides):
        output = folder / "_".join(["run", *overrides])
        common = [f"model.preset={folder}/model.json", "precision=bf16", "steps=300"]
        common += ["optimizer.learning_rate=2e-4", "log_every=100"]
        assert pretrain(small_config, output, *common, *overrides) == 0
        return output

    return run


def assert_same_curve(run, expected, tolerance):
    for ours, theirs in zip(log_lines(run, "train"), log_lines(expected, "train"), strict=True):
        losses = {name: value for name, value in theirs.items() if name.endswith("loss")}
        assert {name: ours[name] for name in losses} == pytest.approx(losses, abs=tolerance)


@pytest.mark.gpu
def test_the_default_paths_follow_the_plain_loss_curve(on_gpu):
    fast = on_gpu()
    record = read_json(fast / "run.json")
    assert (record["kernels"], record["graphs"]) == (True, True), record["self_check"]
    assert_same_curve(fast, on_gpu("kernels=false", "graphs=false"), tolerance=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", ["kernels=true", "kernels=false compile=true"])
def test_graphs_follow_the_loss_curve_under_the_same_dropout(on_gpu, blocks):
    # Other masks would move the curve by chance. A graph draws those of the steps that it records.
    same = ["model.dropout=0.1", *blocks.split()]
    replayed = on_gpu(*same, "graphs=true")
    assert read_json(replayed / "run.json")["graphs"]
    assert_same_curve(replayed, on_gpu(*same, "graphs=false"), tolerance=0.01)
