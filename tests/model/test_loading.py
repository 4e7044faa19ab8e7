import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForPreTraining, AutoTokenizer, BertForMaskedLM

from uniter import UniterConfig, UniterForPreTraining, UniterModel
from uniter.errors import UniterError

PARITY = Path(__file__).parent / "parity"
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture(scope="module")
def model():
    return UniterForPreTraining.from_pretrained(PARITY / "pretraining.pt")


@pytest.fixture
def original():
    return torch.load(PARITY / "pretraining.pt")


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def load(tensors, tmp_path, model_class=UniterForPreTraining):
    torch.save(tensors, tmp_path / "model.pt")
    return model_class.from_pretrained(tmp_path / "model.pt")


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_saving_keeps_weights_and_ties(model, folder):
    again = AutoModelForPreTraining.from_pretrained(folder)
    assert_same_weights(again, model)
    assert again.cls.predictions.decoder.weight is again.uniter.embeddings.word_embeddings.weight
    assert again.feat_regress.projection is again.uniter.img_embeddings.img_linear.weight
    assert json.loads((folder / "config.json").read_text())["format_version"] == 1


def test_a_hub_id_is_read_from_the_hubs_cache(model, folder, tmp_path):
    repository, commit = tmp_path / "hub" / "models--lab--uniter", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    options = {"cache_dir": tmp_path / "hub", "local_files_only": True}
    assert_same_weights(UniterForPreTraining.from_pretrained("lab/uniter", **options), model)


def test_a_bare_encoder_gets_new_heads_and_says_so(model, tmp_path, caplog):
    model.uniter.save_pretrained(tmp_path)
    again = UniterForPreTraining.from_pretrained(tmp_path)
    assert_same_weights(again.uniter, model.uniter)
    assert "cls.predictions, feat_regress, itm_output, region_classifier" in caplog.text
    assert not again.feat_regress.bias.any() and not again.cls.predictions.bias.any()
    assert again.itm_output.weight.std().item() == pytest.approx(0.02, rel=0.3)


def test_old_names_wrapper_and_sizes_without_a_config(model, original, tmp_path, caplog):
    old = {
        name.replace("uniter.", "bert.")
        .replace("LayerNorm.weight", "LayerNorm.gamma")
        .replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in original.items()
    } | {"cls.seq_relationship.weight": torch.zeros(2, 128)}
    again = load({"model_state": old}, tmp_path)
    assert_same_weights(again, model)
    assert (again.config.feature_size, again.config.num_attention_heads) == (40, 2)
    assert "not in this model: cls.seq_relationship" in caplog.text


def test_a_run_folders_config_gives_what_tensors_cannot(original, tmp_path):
    for name in ("log", "ckpt"):
        (tmp_path / name).mkdir()
    stated = {"num_attention_heads": 4, "type_vocab_size": 9}
    (tmp_path / "log" / "model.json").write_text(json.dumps(stated))
    config = load(original, tmp_path / "ckpt").config
    assert (config.num_attention_heads, config.type_vocab_size) == (4, 2)


@pytest.mark.parametrize(
    "name",
    [
        "uniter.encoder.layer.1.attention.self.key.weight",
        "uniter.encoder.layer.0.output.LayerNorm.bias",
        "uniter.embeddings.word_embeddings.weight",
        "uniter.img_embeddings.pos_linear.weight",
        "uniter.pooler.",
        "region_classifier.net.0.bias",
    ],
)
def test_a_missing_weight_is_an_error(original, tmp_path, name):
    kept = {key: tensor for key, tensor in original.items() if not key.startswith(name)}
    with pytest.raises(UniterError, match=r"model\.pt"):
        load(kept, tmp_path)


def test_a_wrong_prefix_is_an_error(original, tmp_path):
    with pytest.raises(UniterError, match="lacks weights"):
        load({f"net.{name}": tensor for name, tensor in original.items()}, tmp_path)


def test_an_encoder_weight_without_a_place_is_an_error(original, tmp_path):
    with pytest.raises(UniterError, match=r"no place for: encoder\.layer\.0\.gate"):
        load(original | {"uniter.encoder.layer.0.gate": torch.ones(1)}, tmp_path)


def test_a_tied_copy_that_differs_is_an_error(original, tmp_path):
    original["cls.predictions.decoder.weight"] = original["cls.predictions.decoder.weight"] + 1
    with pytest.raises(UniterError, match=r"cls\.predictions\.decoder\.weight"):
        load(original, tmp_path)


def test_our_folder_without_an_encoder_weight_is_an_error(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["uniter.encoder.layer.1.qkv.bias"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UniterError, match=r"encoder\.layer\.1\.qkv\.bias"):
        UniterModel.from_pretrained(folder)


def test_another_feature_width_needs_asking_for(folder):
    with pytest.raises(UniterError, match=r"\[128, 40\].*\[128, 64\].*ignore_mismatched_sizes"):
        UniterModel.from_pretrained(folder, feature_size=64)
    model = UniterModel.from_pretrained(folder, feature_size=64, ignore_mismatched_sizes=True)
    assert model.img_embeddings.img_linear.weight.std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_cut_off_weights(folder, tmp_path, share):
    checkpoint = Path(shutil.copy(PARITY / "pretraining.pt", tmp_path))
    for file, source in ((checkpoint, checkpoint), (folder / "model.safetensors", folder)):
        os.truncate(file, int(file.stat().st_size * share))
        with pytest.raises(UniterError, match=f"{source}.*damaged"):
            UniterModel.from_pretrained(source)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UniterError, match="could run code"):
        load({"weight": MakesAFolder()}, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(UniterError, match="Upgrade uniter"):
        UniterModel.from_pretrained(folder)


@pytest.mark.parametrize(("preset", "millions"), [("tiny", 4.7), ("base", 109.9), ("large", 335.7)])
def test_presets(preset, millions):
    with torch.device("meta"):
        model = UniterModel(UniterConfig.from_preset(preset))
    assert model.num_parameters() / 1e6 == pytest.approx(millions, abs=0.06)


@pytest.mark.hub
@pytest.mark.parametrize("name", [TINY_BERT, "google-bert/bert-base-cased"])
@torch.no_grad()
def test_starting_from_bert_gives_berts_predictions(name, caplog):
    texts = ["A dog runs on the beach.", "Two cats"]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    real = inputs.attention_mask.bool()
    model = UniterForPreTraining.from_pretrained(name, feature_size=16)
    assert "img_embeddings" in caplog.text
    assert model.uniter.img_embeddings.img_linear.in_features == 16
    expected = BertForMaskedLM.from_pretrained(name)(**inputs).logits[real]
    actual = model(**inputs, labels=inputs.input_ids).logits["mlm"]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
