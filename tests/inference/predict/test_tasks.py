"""For every task, a single call, a batch and a table all say what evaluation says."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.runs import pretrain
from uniter import Predictor, UniterProcessor
from uniter.cli.main import main
from uniter.data.store import FeatureStore, Regions
from uniter.errors import UniterError
from uniter.inference.table import predict_table
from uniter.train.evaluate import open_evaluation

CASES = {
    "vqa": ["vqa"],
    "retrieval": ["retrieval"],
    "pair-attn": ["nlvr2"],
    "triplet": ["nlvr2", "task.variant=triplet"],
    "snli-ve": ["snli-ve"],
    "vcr": ["vcr"],
    "referring": ["referring"],
    "classification": ["classification"],
    "multilabel": ["multilabel"],
    "regression": ["regression"],
    "fusion": ["classification", "fusion.name=gmu", "fusion.vectors=[sound,noise]"],
    "vectors": ["classification", "fusion.name=gmu", "data.features=[]"],
}
CHOICES = ("answer_choices", "rationale_choices")


def rows_of(problems, task):
    """The first test rows of a task's table, and the same as examples for a predictor."""
    store = FeatureStore(problems.folder / "features")
    table = pq.read_table(problems.folder / task / "examples.parquet").to_pylist()
    rows = [row for row in table if row["split"] == "test"][:9]
    examples = []
    for row in rows:
        names = row["images"][: 2 if task == "nlvr2" else 1]
        images = [store[store.keys.to_pylist().index(name)] for name in names]
        examples.append({"image": images, "text": row["text"]})
        examples[-1] |= {name: row[name] for name in CHOICES if name in row}
        row |= dict(zip(["left", "right"] if len(names) > 1 else ["image"], names, strict=True))
    return rows, examples


def assert_as_evaluated(task, prediction, output, labels):
    best = prediction[0] if prediction else {}
    if task == "vqa":
        assert best["answer"] == labels[int(output[0])]
    elif task == "referring":
        assert best["region"] == output[0]
        assert best["box"] == [100 * output[0], 0, 100 * output[0] + 100, 100]
    elif task == "regression":
        assert best == {"value": pytest.approx(output[0], rel=1e-5)}
    elif task == "retrieval":
        assert best == {"score": pytest.approx(1 / (1 + np.exp(-output[0])), abs=1e-5)}
    elif task == "vcr":
        sets = torch.tensor(output).view(5, 4).softmax(1)
        for answer in prediction:
            expected = sets[0, answer["choice"]].item(), sets[1 + answer["choice"]].max().item()
            assert (answer["score"], answer["rationale_score"]) == pytest.approx(expected, abs=1e-5)
    else:
        scores = dict(zip(labels, output, strict=True))
        scores = {name: p for name, p in scores.items() if task != "multilabel" or p > 0.5}
        assert {a["label"]: a["score"] for a in prediction} == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_predictions_are_those_of_evaluation(case, trained, problems, same, tmp_path):
    task, model = CASES[case][0], trained(*CASES[case])
    features = [] if case == "vectors" else [problems.folder / "features"]
    predictor, (rows, examples) = Predictor.from_pretrained(model), rows_of(problems, task)
    for row, example in zip(rows, examples, strict=True):
        row |= {name: row[f"vectors/{name}"] for name in ("sound", "noise")}
        if case == "vectors":
            example.clear()
        if names := predictor.model.config.vector_names:
            example["vectors"] = {name: row[name] for name in names}
    predictions = predictor.batch(examples)

    saved = open_evaluation(model, problems.folder / task, features, precision="fp32")
    first = saved.task.corpus.rows.argsort()[: len(rows)]
    outputs = saved.task.sweep(
        saved.world.runner(saved.model), lambda n: saved.task.sequences(first[n]), len(rows)
    )
    for prediction, output in zip(predictions, outputs, strict=True):
        assert_as_evaluated(task, prediction, output, saved.model.config.labels)
        scores = [answer.get("score", 0) for answer in prediction]
        assert scores == sorted(scores, reverse=True)

    same([predictor(**example) for example in examples], predictions)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    predict_table(predictor, tmp_path / "in.jsonl", tmp_path / "out.jsonl", features=features)
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [row["id"] for row in written] == [row["id"] for row in rows]
    same([row["predictions"] for row in written], predictions)


def test_the_processor_lays_out_two_images_as_the_task_does(trained, problems):
    predictor = Predictor.from_pretrained(trained("nlvr2"))
    examples = rows_of(problems, "nlvr2")[1]
    images, texts = ([example[key] for example in examples] for key in ("image", "text"))
    logits = predictor.model(**predictor.processor(images=images, text=texts)).logits
    expected = [best["score"] for [best] in predictor.batch(examples, top=1)]
    assert logits.softmax(1).amax(1).tolist() == pytest.approx(expected, abs=1e-6)
    with pytest.raises(UniterError, match="takes 2 image"):
        predictor(images[0][0], "left")


def test_vcr_from_the_command_line_without_rationales(trained, problems, capsys):
    [row, *_], [example, *_] = rows_of(problems, "vcr")
    command = ["predict", str(trained("vcr")), "--features", str(problems.folder / "features")]
    command += ["--image", row["image"], "--text", row["text"], "--json"]
    capsys.readouterr()
    assert main([*command, *(f"--choice={choice}" for choice in row["answer_choices"])]) == 0
    predictor = Predictor.from_pretrained(trained("vcr"))
    expected = [
        {key: a[key] for key in ("answer", "choice", "score")} for a in predictor(**example)
    ]
    assert json.loads(capsys.readouterr().out) == [pytest.approx(a, abs=1e-5) for a in expected]
    assert main([*command, "--choice=red"]) == 1
    assert "a list of 4 strings" in capsys.readouterr().err
    [_, person, _] = predictor.processor(text="[person_2]").input_ids[0].tolist()
    assert predictor.processor.tokenizer.convert_ids_to_tokens(person) == "[person_2]"


def test_vectors_from_the_command_line(trained, capsys):
    command = ["predict", str(trained(*CASES["vectors"])), "--vector=sound=[[900,901,900,900]]"]
    capsys.readouterr()
    assert main([*command, "--vector=noise=1,2,3"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 4
    for more, message in {
        (): "needs the vector 'noise'",
        ("--vector=noise=1,2",): "'noise' 3 wide, not 2",
        ("--vector=noise=1,2,NaN",): "finite",
        ("--vector=noise=1,2,3", "--text=red"): "no use for text",
    }.items():
        assert main([*command, *more]) == 1
        assert message in capsys.readouterr().err


def test_a_pretrained_model_matches_and_fills_masks(small_config, small_data, tmp_path):
    assert pretrain(small_config, tmp_path, "steps=2") == 0
    predictor = Predictor.from_pretrained(tmp_path / "model")
    store, tokenizer = FeatureStore(small_data / "features"), predictor.processor.tokenizer
    word = tokenizer.convert_ids_to_tokens(len(tokenizer) - 1)
    texts = [word, f"[MASK] {word} [MASK]"]
    match, filled = predictor.batch([{"image": store[0], "text": text} for text in texts], top=2)

    inputs = predictor.processor(store[0], texts, keep_masks=True)
    assert inputs.input_ids.tolist() == tokenizer(texts, padding=True).input_ids
    out = predictor.model(**inputs)
    assert match == [{"score": pytest.approx(out.logits["itm"].softmax(1)[0, 1].item())}]
    words = predictor.model.cls["predictions"](out.text_states[1, [1, 3]]).topk(2).indices
    assert [(a["mask"], a["word"]) for a in filled] == [
        (mask, name) for mask in (0, 1) for name in tokenizer.convert_ids_to_tokens(words[mask])
    ]

    key = store.keys[0].as_py()
    (tmp_path / "in.csv").write_text("image,caption\n" + "".join(f"{key},{t}\n" for t in texts))
    predict_table(predictor, tmp_path / "in.csv", tmp_path / "out.csv", features=[store.folder])
    rows = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert [row["word"] for row in rows] == ["", filled[0]["word"], filled[2]["word"]]


def test_a_file_of_the_original_code(problems):
    file = Path(__file__).parents[2] / "model" / "parity" / "nlvr2_pair.pt"
    predictor = Predictor.from_pretrained(file, tokenizer=problems.folder / "tokenizer")
    features = np.ones((2, predictor.model.config.feature_size))
    regions = Regions(features, np.array([[0, 0, 1, 1], [0, 0, 0.5, 1]]), np.ones(2))
    assert {answer["label"] for answer in predictor((regions, regions), "red")} == {"True", "False"}
    processor = UniterProcessor.from_pretrained(file, tokenizer=problems.folder / "tokenizer")
    assert processor((regions, regions), "red").region_type_ids.tolist() == [[1, 1], [2, 2]]
    with pytest.raises(UniterError, match="--detector visual-genome --weights FILE"):
        processor.regions(b"a photo")
