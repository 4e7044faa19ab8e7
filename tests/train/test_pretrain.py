"""`uniter pretrain` and `uniter evaluate` in one process, as users call them."""

import json
import os
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from tests.runs import assert_same_run, interrupted_copy, log_lines, pretrain, weights
from uniter import UniterForPreTraining
from uniter.bench.generated import generate
from uniter.cli.main import main
from uniter.files import read_json, write_json

SETTINGS = ["model.dropout=0.1", "precision=bf16", "save_every=3", "validate_every=6"]


@pytest.fixture(scope="module")
def run(small_config, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    assert pretrain(small_config, output, *SETTINGS, "keep_checkpoints=3") == 0
    return output


@pytest.fixture
def refused(small_config, tmp_path, capsys):
    def refused(*overrides, output=tmp_path / "refused"):
        assert pretrain(small_config, output, *overrides) == 1
        return capsys.readouterr().err

    return refused


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    """Overrides for data whose features are wider and have no soft labels."""
    folder = tmp_path_factory.mktemp("wider")
    generate(folder, 6, 101, feature_size=30, num_classes=0)
    return f"{{examples: {folder}/examples, features: {folder}/features, mix: {{mrfr: 1}}}}"


def test_what_a_run_leaves(run):
    record = read_json(run / "run.json")
    assert (record["engine"], record["world_size"], record["precision"]) == ("plain", 1, "bf16")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["12", "6", "9"]
    assert all(line["tokens_per_second"] > 0 for line in log_lines(run, "train"))
    first, last = log_lines(run, "validation")
    assert (first["step"], last["step"]) == (6, 12)
    for objective in ("mlm", "mlm_wrong_image", "mrfr", "mrc", "mrc_kl", "itm", "wra"):
        assert 0 <= last[f"small/{objective}/accuracy"] <= 1
        assert last[f"small/{objective}/loss"] != first[f"small/{objective}/loss"]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/gradient_norm")] == list(range(1, 13))

    model = UniterForPreTraining.from_pretrained(run / "model")
    assert (model.dtype, model.config.detector) == (torch.float32, {"name": "generated"})
    assert AutoTokenizer.from_pretrained(run / "model").tokenize("w3 w4") == ["w3", "w4"]
    last_checkpoint = UniterForPreTraining.from_pretrained(run / "checkpoints" / "12")
    torch.testing.assert_close(last_checkpoint.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_saved_model_scores_as_it_did_in_training(run, small_data, capsys):
    data = [f"--examples={small_data}/examples", f"--features={small_data}/features"]
    options = ["--split=val", "--precision=bf16", "--json"]
    assert main(["evaluate", str(run / "model"), *data, *options]) == 0
    scores, last = json.loads(capsys.readouterr().out), log_lines(run, "validation")[-1]
    assert len(scores) == 14
    assert scores == {key: last[key.replace("val/", "small/")] for key in scores}


@pytest.mark.parametrize("name", ["modle", "rnus/model", "my model"])
def test_a_mistyped_model_folder(name, small_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    data = [f"--examples={small_data}/examples", f"--features={small_data}/features"]
    assert main(["evaluate", name, *data]) == 1
    assert f"There is no folder or file {name} in {tmp_path}." in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sums are not in a fixed order")
def test_resuming_is_exact_with_dropout_on(run, small_config, tmp_path):
    resumed = interrupted_copy(run, tmp_path / "resumed", step=6)
    assert pretrain(small_config, resumed, *SETTINGS) == 0
    assert_same_run(resumed, run, tolerance=0)


def test_one_step_is_a_run(small_config, tmp_path):
    assert pretrain(small_config, tmp_path, "steps=1", "examples_per_step=1") == 0
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_finished_run_is_never_overwritten(run, small_config, refused):
    before = (run / "model" / "model.safetensors").stat()
    assert pretrain(small_config, run, *SETTINGS) == 0
    assert "seed: 1 there, 2 here" in refused(*SETTINGS, "seed=2", output=run)
    assert (run / "model" / "model.safetensors").stat().st_mtime_ns == before.st_mtime_ns


def test_a_cut_off_shard(small_data, refused, tmp_path):
    features = shutil.copytree(small_data / "features", tmp_path / "features")
    [shard] = features.glob("*.tar")
    os.truncate(shard, 5000)
    assert f"{shard} is cut off" in refused(f"data.small.features={features}")


def test_a_diverged_run_stops_and_saves_nothing(refused, tmp_path):
    assert "not finite" in refused("optimizer.learning_rate=1e30", "save_every=6", output=tmp_path)
    assert not (tmp_path / "model").exists() and not (tmp_path / "checkpoints").exists()


def test_another_feature_width_needs_a_new_projection(run, wider, refused, small_config, tmp_path):
    settings = ["model.from_scratch=false", f"model.checkpoint={run}/model", f"data.small={wider}"]
    message = refused(*settings)
    assert all(part in message for part in ("25 wide", "30 wide", "model.new_projection=true"))

    settings += ["model.new_projection=true", "steps=1", "optimizer.learning_rate=1e-9"]
    assert pretrain(small_config, tmp_path, *settings) == 0
    before, after = weights(run), weights(tmp_path)
    assert after["uniter.img_embeddings.img_linear.weight"].shape == (32, 30)
    kept = "uniter.encoder.layer.1.qkv.weight"
    torch.testing.assert_close(after[kept], before[kept])


def test_another_detector_of_the_same_width(run, small_data, refused, tmp_path):
    features = shutil.copytree(small_data / "features", tmp_path / "features")
    manifest = read_json(features / "manifest.json")
    write_json(features / "manifest.json", manifest | {"detector": {"name": "other"}})
    start = ["model.from_scratch=false", f"model.checkpoint={run}/model"]
    assert "'other'" in refused(*start, f"data.small.features={features}")


def test_data_that_cannot_be_trained_on(wider, refused, tmp_path):
    assert "same detector" in refused(f"data.wider={wider}")
    assert "no soft labels" in refused(f"data.small={wider}", "data.small.mix.mrc_kl=1")
    assert "Raise tokens_per_pack" in refused("tokens_per_pack=10")
    assert "model.tokenizer" in refused(f"model.tokenizer={tmp_path}")


@pytest.mark.hub
def test_starting_from_the_presets_bert(small_config, tmp_path):
    settings = ["model={preset: tiny}", "steps=1", "optimizer.learning_rate=1e-9"]
    assert pretrain(small_config, tmp_path, *settings) == 0
    model = UniterForPreTraining.from_pretrained(tmp_path / "model")
    bert = UniterForPreTraining.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    assert (model.config.feature_size, model.config.num_region_classes) == (25, 7)
    torch.testing.assert_close(model.cls.state_dict(), bert.cls.state_dict())
    torch.testing.assert_close(model.uniter.encoder.state_dict(), bert.uniter.encoder.state_dict())
