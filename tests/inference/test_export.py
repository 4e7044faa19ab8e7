"""An export gives torch's answers at any shape, and one from outside reads nothing but itself."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import BertTokenizer

from tests.model.tiny import KINDS, SOUND, WIDTH, WORDS, inputs_for, tiny
from uniter import Predictor, UniterForClassification, UniterProcessor
from uniter.bench.generated import SPECIAL_TOKENS
from uniter.cli.main import main
from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.inference import export as exporting
from uniter.inference.export import export
from uniter.inference.int8 import quantise
from uniter.tasks.entailment import NLVR2_LABELS

onnx = pytest.importorskip("onnx")

SEPARATE = {"name": "gmu", "states": "separate", "vectors": SOUND}
# Each kind of tiny model, its task, and any other fields of its config.
CASES = {
    "pretraining": (None, {}),
    "vcr": ("vcr", {"vocab_size": WORDS + 81, "fusion": SEPARATE}),
    "referring": ("referring", {}),
    "aligned": ("retrieval", {}),
    "nlvr2": ("nlvr2", {"id2label": dict(enumerate(NLVR2_LABELS)), "num_labels": 2}),
    "probe": ("multilabel", {"problem_type": "multi_label_classification"}),
    "vectors": ("regression", {"num_labels": 1}),
}
ANSWERS = {"id2label": dict(enumerate(["red", "green", "blue"]))}


def save(folder, kind, task, **fields):
    if task:
        fields["task"] = KINDS[kind][1].get("task", {}) | {"name": task}
    tiny(kind, **{"num_hidden_layers": 1} | fields).save_pretrained(folder)
    words = [*SPECIAL_TOKENS, *(f"w{n}" for n in range(WORDS - len(SPECIAL_TOKENS)))]
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    return folder


def examples_for(predictor, count):
    rng, config = np.random.default_rng(0), predictor.model.config

    def regions():
        boxes = np.sort(rng.random((rng.integers(1, 20), 2, 2)), axis=1).reshape(-1, 4)
        return Regions(rng.normal(size=(len(boxes), WIDTH)), boxes, boxes[:, 0], None, 64, 48)

    def text():
        return " ".join(rng.choice(["w1", "w7", "w20", "[MASK]"], rng.integers(1, 18)))

    def example():
        images = [regions() for _ in range(2 if predictor.task == "nlvr2" else 1)]
        parts = {"image": images, "text": text()} if config.has_encoder else {}
        if predictor.task == "vcr":
            parts["answer_choices"] = [text() for _ in range(4)]
        if config.vector_names:
            parts["vectors"] = {"sound": rng.normal(size=(rng.integers(1, 12), 2))}
        return parts

    return [example() for _ in range(count)]


def assert_predicts_alike(folder, exported):
    ours, theirs = (Predictor.from_pretrained(path, "cpu") for path in (exported, folder))
    for count in 1, 7:
        examples = examples_for(theirs, count)
        inputs = theirs.inputs(theirs.open(examples))
        logits, expected = (p.model(**inputs).logits for p in (ours, theirs))
        if theirs.task == "pretraining":
            logits, expected = logits["itm"], expected["itm"]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        for answers, wanted in zip(ours.batch(examples), theirs.batch(examples), strict=True):
            for answer, other in zip(answers, wanted, strict=True):
                assert answer == {key: pytest.approx(v, abs=1e-4) for key, v in other.items()}


@pytest.fixture(autouse=True)
def text_tower(monkeypatch):
    def embed(texts):
        return np.cos([len(text) * np.arange(WIDTH) for text in texts], dtype=np.float32)

    def embedders(config, *_, **__):
        return {"tower:siglip": embed} if config.text_towers else {}

    monkeypatch.setattr("uniter.inference.regions.text_embedders", embedders)


@pytest.fixture(scope="module")
def vqa(tmp_path_factory):
    """Return a folder with a `model` of two layers, and its export `onnx`."""
    folder = tmp_path_factory.mktemp("vqa")
    save(folder / "model", "vqa", "vqa", num_hidden_layers=2, **ANSWERS)
    assert main(["export", str(folder / "model"), "--out", str(folder / "onnx")]) == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
def test_every_task_predicts_as_torch_does(kind, tmp_path):
    task, fields = CASES[kind]
    export(save(tmp_path / "model", kind, task, **fields), tmp_path / "onnx")
    assert_predicts_alike(tmp_path / "model", tmp_path / "onnx")


def test_vqa_predicts_as_torch_does_from_standard_operators(vqa):
    assert_predicts_alike(vqa / "model", vqa / "onnx")
    assert {node.domain for node in onnx.load(vqa / "onnx/model.onnx").graph.node} == {""}
    assert b"uniter/model" not in (vqa / "onnx/model.onnx").read_bytes()  # in a stack trace


def test_batches_on_threads_of_their_own_give_the_same_answers(vqa, monkeypatch):
    examples = examples_for(alone := Predictor.from_pretrained(vqa / "onnx", "cpu"), 9)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    threaded = Predictor.from_pretrained(vqa / "onnx", "cpu")
    alone.cpu_tokens = threaded.cpu_tokens = 20
    for answers, wanted in zip(threaded.batch(examples), alone.batch(examples), strict=True):
        assert answers == [a | {"score": pytest.approx(a["score"], abs=1e-6)} for a in wanted]
    assert "single_threaded" in vars(threaded.model)


@pytest.mark.slow
def test_int8_is_close_and_does_not_depend_on_the_batch(vqa, tmp_path):
    assert 1e-4 < export(vqa / "model", tmp_path, int8=True) < 0.1
    ours, theirs = (Predictor.from_pretrained(path, "cpu") for path in (tmp_path, vqa / "model"))
    task = theirs.open(examples_for(theirs, 9))
    logits, expected = (p.model(**theirs.inputs(task)).logits for p in (ours, theirs))
    torch.testing.assert_close(logits, expected, atol=0.1, rtol=0)
    alone = [ours.model(**ours.inputs(task, np.array([n]))).logits for n in range(9)]
    assert (torch.cat(alone) - logits).abs().median() < 1e-5


def test_int8_weights_cannot_saturate_a_sum_of_two_products():
    weight = torch.randn(500, 64)
    levels, scales = quantise(weight)
    pairs = levels.long().unflatten(1, (-1, 2))
    assert max(pairs.clamp(min=0).sum(2).max(), -pairs.clamp(max=0).sum(2).min()) * 255 < 2**15
    assert ((levels * scales[:, None] - weight).abs() <= 0.501 * scales[:, None]).all()
    assert levels.abs().amax(1).median() > 80  # where 7 bits would give 64


def test_an_export_that_differs_is_not_written(vqa, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_write", lambda *a: shutil.copy(vqa / "onnx/model.onnx", a[2]))
    model = save(tmp_path / "model", "vqa", "vqa", **ANSWERS)
    with pytest.raises(UniterError, match="differ from torch's"):
        export(model, tmp_path / "onnx")
    assert list(tmp_path.iterdir()) == [model]


def test_a_new_head_is_exported_beside_its_former_processor(vqa, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_write", lambda *a: shutil.copy(vqa / "onnx/model.onnx", a[2]))
    model = UniterForClassification.from_pretrained(vqa / "model")
    former = Predictor.from_pretrained(vqa / "model", "cpu").model
    model.classifier.load_state_dict(former.vqa_output.state_dict())  # to fit the same graph
    for part in model, UniterProcessor.from_pretrained(vqa / "model"):
        part.save_pretrained(tmp_path / "model")  # as Trainer does
    export(tmp_path / "model", tmp_path / "onnx")
    assert_predicts_alike(tmp_path / "model", tmp_path / "onnx")


def test_what_cannot_be_exported_is_refused(vqa, tmp_path, monkeypatch):
    with pytest.raises(UniterError, match="is not empty"):
        export(vqa / "model", vqa / "onnx")
    with pytest.raises(UniterError, match="Leave out --int8"):
        export(save(tmp_path / "model", "vectors", "classification"), tmp_path / "a", int8=True)
    monkeypatch.setattr(exporting, "MAX_BYTES", 1000)
    with pytest.raises(UniterError, match="an ONNX file holds 2"):
        export(vqa / "model", tmp_path / "a")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UniterError, match=r"need onnxruntime.*uniter-vl\[onnx\]"):
        Predictor.from_pretrained(vqa / "onnx")
    with pytest.raises(UniterError, match="need onnxruntime"):
        export(vqa / "model", tmp_path / "a")


def test_an_export_only_predicts_and_checks_its_inputs(vqa, tmp_path, capsys):
    assert main(["export", str(vqa / "onnx"), "--out", str(tmp_path)]) == 1
    assert main(["evaluate", str(vqa / "onnx"), "--examples=a", "--features=b"]) == 1
    assert capsys.readouterr().err.count("is an ONNX export, which can only predict") == 2
    predictor = Predictor.from_pretrained(vqa / "onnx")
    with pytest.raises(UniterError, match="can only predict"):
        predictor.save_pretrained(tmp_path)
    with pytest.raises(UniterError, match="can only predict"):
        predictor.embed(texts="w1")
    with pytest.raises(UniterError, match="must be normalised"):
        predictor(Regions(np.ones((1, WIDTH)), np.array([[0, 0, 64, 48]]), np.ones(1)), "w1")
    with pytest.raises(UniterError, match=r"takes .* but was given .*region_type_ids"):
        predictor.model(**inputs_for(predictor.model))


@pytest.mark.parametrize("location", ["{}/private", "../private", "private", "link"])
def test_a_graph_cannot_take_its_weights_from_another_file(location, vqa, tmp_path, monkeypatch):
    folder = shutil.copytree(vqa / "onnx", tmp_path / "onnx")
    model = onnx.load(folder / "model.onnx")
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    (tmp_path / "private").write_bytes(weights.raw_data)
    (folder / "link").symlink_to(tmp_path / "private")
    weights.ClearField("raw_data")
    weights.data_location = weights.EXTERNAL
    weights.external_data.add(key="location", value=location.format(tmp_path))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UniterError, match="hold its own weights"):
        Predictor.from_pretrained(folder)


def test_the_example_needs_no_torch(vqa, tmp_path, monkeypatch, capsys):
    predictor = Predictor.from_pretrained(vqa / "model", "cpu")
    [regions] = predictor.processor.regions(examples_for(predictor, 1)[0]["image"])
    np.savez(file := tmp_path / "photo.npz", features=regions.features, boxes=regions.boxes)
    [best] = predictor(regions, "w3 w4", top=1)
    monkeypatch.setattr(sys, "argv", ["", str(vqa / "onnx"), str(file), "w3 w4"])
    with monkeypatch.context() as patch:
        for name in "torch", "transformers", "uniter":
            patch.setitem(sys.modules, name, None)
        runpy.run_path(Path(__file__).parents[2] / "examples" / "predict_onnx.py")
    assert capsys.readouterr().out == f"{best['answer']}\n"
