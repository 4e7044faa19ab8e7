"""A run knows its data and its start model by content, wherever they lie."""

import json
import shutil

import numpy as np
import pytest
from transformers import BertTokenizer

from tests.runs import weights
from uniter.cli.main import main
from uniter.data.store import Manifest, Regions, StoreWriter
from uniter.importers import import_examples

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "which", "one", "two"]
PHOTOS = [f"{n}.png" for n in range(6)]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
CONFIG = """
output: out
steps: 2
save_every: 1
examples_per_step: 4
task: {name: vqa, min_answer_count: 1}
model: {checkpoint: start/model}
data: {examples: table, features: store}
"""
SCRATCH = "model.checkpoint=null model.from_scratch=true model.preset=sizes.json"


def write_store(folder, keys=PHOTOS, seed=0):
    features = np.random.default_rng(seed).normal(size=(len(keys), 1, 4))
    with StoreWriter(folder, Manifest(detector={}, feature_size=4, num_classes=0)) as writer:
        for key, values in zip(keys, features, strict=True):
            writer.add(key, Regions(values, np.array([[0, 0, 1, 1]]), np.ones(1)))


def write_tokenizer(words):
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained("tokenizer")


def train_start(*overrides):
    command = f"finetune run.yaml output=start model.tokenizer=tokenizer {SCRATCH}"
    return main([*command.split(), *overrides])


def interrupt():
    shutil.rmtree("out/model")
    shutil.rmtree("out/checkpoints/2")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("here")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        rows = [f"{photo},which {word},{word}\n" for photo in PHOTOS for word in WORDS[-2:]]
        (folder / "table.csv").write_text("image,question,answer\n" + "".join(rows))
        (folder / "sizes.json").write_text(json.dumps(SIZES))
        (folder / "run.yaml").write_text(CONFIG)
        import_examples("vqa", "table.csv", "table")
        write_store("store")
        write_tokenizer(WORDS)
        assert train_start() == main(["finetune", "run.yaml"]) == 0
    return folder


@pytest.fixture(autouse=True)
def moved(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "there"))


def test_a_run_resumes_with_moved_inputs_and_a_grown_store(finished, tmp_path):
    interrupt()
    write_store("store", ["extra.png"])
    names = {"data.examples": "table", "data.features": "store", "model.checkpoint": "start/model"}
    places = [f"{key}={shutil.move(name, tmp_path / key)}" for key, name in names.items()]
    assert main(["finetune", "run.yaml", *places]) == 0
    resumed, expected = weights(tmp_path / "there/out"), weights(finished / "out")
    assert all(resumed[name].equal(tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("changes", [{"seed": 1}, {"keys": PHOTOS[::-1]}])
def test_a_rebuilt_store_is_named(changes, capsys):
    shutil.rmtree("store")
    write_store("store", **changes)
    for prepare in (lambda: None, interrupt):
        prepare()
        assert main(["finetune", "run.yaml"]) == 1
        assert "/store holds other features" in capsys.readouterr().err


def test_a_changed_start_model_is_named(capsys, monkeypatch):
    # Once its folder is gone, start/model reads as a hub id.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.rmtree("start")
    assert main(["finetune", "run.yaml"]) == 0
    assert "finished already" in capsys.readouterr().err
    assert train_start("seed=1") == 0
    for prepare in (lambda: None, interrupt):
        prepare()
        assert main(["finetune", "run.yaml"]) == 1
        assert "start/model holds another start model" in capsys.readouterr().err


def test_other_sizes_words_and_examples_are_named(tmp_path, capsys):
    (tmp_path / "there/sizes.json").write_text(json.dumps(SIZES | {"num_attention_heads": 1}))
    write_tokenizer([*WORDS[:-2], "two", "one"])
    (tmp_path / "there/table.csv").write_text("image,question,answer\n1.png,which,one\n")
    import_examples("vqa", "table.csv", "table", overwrite=True)
    assert train_start() == 1
    named = [line.split(":")[0].strip() for line in capsys.readouterr().err.splitlines()[-3:]]
    assert sorted(named) == ["data.examples", "model.preset", "model.tokenizer"]


def test_a_check_finds_a_held_out_copy_whose_features_differ(tmp_path, capsys):
    rows = [
        "image,question,answer,split",
        "a,which,one,train",
        "b,which,two,train",
        "c,which,one,val",
    ]
    (tmp_path / "copies.csv").write_text("\n".join(rows))
    import_examples("vqa", tmp_path / "copies.csv", "copies")
    with StoreWriter("store", Manifest.read("store")) as writer:
        for value, (key, checksum) in enumerate({"a": 7, "b": 8, "c": 7}.items(), 1):
            regions = Regions(np.full((1, 4), value), np.array([[0, 0, 1, 1]]), np.ones(1))
            writer.add(key, regions, (checksum, 1))
    assert main(["check", "run.yaml", "data.examples=copies"]) == 1
    assert "the image and the text of a training example" in capsys.readouterr().out


def test_a_missing_photo_is_reported_though_it_has_a_namesake(capsys):
    shutil.rmtree("store")
    write_store("store", [f"old/{photo}" if photo == "4.png" else photo for photo in PHOTOS])
    for command in (
        "finetune run.yaml output=new",
        "check run.yaml",
        "evaluate out/model --examples table --features store --split train",
        "predict out/model --table table.csv --features store",
        "predict out/model --image 4.png --text which --features store",
    ):
        assert main(command.split()) == 1, command
        assert "'4.png' is not taken to mean 'old/4.png'" in capsys.readouterr().err
