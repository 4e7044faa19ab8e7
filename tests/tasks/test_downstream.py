"""Each task learns its generated problem, and predicts the same after saving and reloading."""

import csv
import json
from functools import cache

import pytest

from tests.runs import finetune, log_lines
from uniter.files import read_json
from uniter.train.evaluate import evaluate

# Task, overrides, metric, and what it must reach on held-out images. Comments give chance.
CASES = {
    "vqa": ("vqa", ["steps=80"], "accuracy", 0.95),  # 0.25
    "softmax": ("vqa", ["task.loss=softmax", "steps=80"], "accuracy", 0.95),
    "classification": ("classification", ["steps=80"], "macro_f1", 0.95),
    "multilabel": ("multilabel", ["steps=100"], "samples_f1", 0.9),  # 0.7
    "regression": ("regression", ["steps=80"], "correlation", 0.95),
    "snli-ve": ("snli-ve", ["steps=100"], "accuracy", 0.95),  # 0.6
    "triplet": ("nlvr2", ["task.variant=triplet", "steps=300"], "accuracy", 0.9),  # 0.5
    "pair": ("nlvr2", ["task.variant=pair", "steps=200"], "accuracy", 0.9),
    "pair-attn": ("nlvr2", ["steps=200"], "accuracy", 0.9),
    "vcr": ("vcr", ["steps=300", "examples_per_step=8"], "q_a", 0.9),  # 0.25
    "referring": ("referring", ["steps=200"], "accuracy", 0.9),  # 0.36
    "hinge": ("referring", ["task.loss=hinge", "task.mlp=2", "steps=200"], "accuracy", 0.9),
    "retrieval": ("retrieval", ["steps=200"], "image_r@10", 0.9),  # 0.25
    "hard": (
        "retrieval",
        ["steps=300", "task.candidates=3", "task.negatives=2", "examples_per_step=16"],
        "image_r@10",
        0.9,
    ),
}


@pytest.fixture(scope="module")
def trained(problems, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")

    @cache
    def trained(case):
        """The run's folder, and a function that evaluates its model."""
        task, overrides, *_ = CASES[case]
        assert finetune(problems.config(task), folder / case, *overrides) == 0

        @cache
        def score(split):
            data = problems.folder / task, problems.folder / "features"
            out = folder / case / split
            return evaluate(folder / case / "model", *data, split, out=out, precision="fp32")

        return folder / case, score

    return trained


@pytest.mark.parametrize("case", CASES)
def test_learns_and_reloads(trained, case):
    task, _, metric, goal = CASES[case]
    run, score = trained(case)
    assert score("test")[metric] >= goal
    assert read_json(run / "test" / "scores.json")[metric] >= goal
    in_training, reloaded = log_lines(run, "validation")[-1], score("val")
    assert reloaded == pytest.approx({key: in_training[f"{task}/{key}"] for key in reloaded})
    if task != "retrieval":
        assert score("blind") == {}
        assert len(list((run / "blind").iterdir())) == 2


def predictions(trained, case, name):
    run, score = trained(case)
    score("test")
    return (run / "test" / name).read_text()


def test_vqa_submission(trained, problems):
    answers = json.loads(predictions(trained, "vqa", "submission.json"))
    assert [row["question_id"] for row in answers] == list(range(1, 721, 6))
    assert answers[0] == {
        "question_id": 1,
        "answer": ["red", "green", "blue", "white"][problems.colours[0]],
    }
    assert set(trained("vqa")[1]("test")) == {"accuracy", "accuracy (other)"}


def test_nlvr2_submission(trained):
    rows = list(csv.reader(predictions(trained, "pair", "submission.csv").splitlines()))
    assert [row[0] for row in rows] == list(map(str, range(1, 721, 6)))
    assert {row[1] for row in rows} == {"True", "False"}


def test_vcr_submission(trained):
    rows = list(csv.DictReader(predictions(trained, "vcr", "submission.csv").splitlines()))
    assert [int(row["annot_id"]) for row in rows] == list(range(1, 721, 6))
    assert len(rows[0]) == 21
    for prefix in ("answer", "rationale_conditioned_on_a3"):
        assert sum(float(rows[5][f"{prefix}_{k}"]) for k in range(4)) == pytest.approx(1)


def test_referring_predictions(trained):
    rows = json.loads(predictions(trained, "referring", "predictions.json"))
    right = [row["pred_box"] == pytest.approx(row["tgt_box"], abs=0.01) for row in rows]
    assert sum(right) / len(rows) == pytest.approx(trained("referring")[1]("test")["accuracy"])
