"""The targets and scores of VQA, referring expressions and NLVR2, and the files of predictions."""

import numpy as np
import pytest

from uniter.tasks.finetuning.predictions import write_csv


def test_vqa_targets_follow_the_votes(build):
    votes = ["one"] + ["Two", "2"] + ["cat"] * 3 + ["the dog"] * 4
    rows = [{"answers": votes}, *({"answers": [name]} for name in ("1", "2", "cat", "dog"))]
    *_, task = build("vqa", "task.min_answer_count=1", rows=rows)
    many, single = (
        dict(zip(task.label_names, row, strict=True)) for row in task.labels(np.array([0, 3]))
    )
    assert many == pytest.approx({"1": 0.3, "2": 0.6, "cat": 0.9, "the dog": 1})
    assert single == {"1": 0, "2": 0, "cat": 1, "the dog": 0}


def test_referring_reports_its_ceiling(build):
    boxes = [[0, 0, 100, 100], [100, 0, 100, 100], [110, 0, 100, 100], [0, 150, 40, 40]]
    *_, run, _ = build(
        "referring",
        "data.train_split=some",
        rows=[{"box": boxes[0], "split": "some", "images": ["1.jpg"]}]
        + [{"box": box, "split": "val"} for box in boxes],
    )
    validation = run.validation
    assert validation.scores(np.arange(4), np.zeros((4, 1), int)) == {
        "accuracy": 0.25,
        "ceiling": 0.75,
    }


def test_nlvr2_consistency_groups_by_set_and_sentence(build):
    ids = ["dev-1-0-0", "dev-1-1-0", "dev-1-0-1", "dev-2-0-0"]
    *_, task = build(
        "nlvr2", rows=[{"id": i, "images": ["0.jpg", "1.jpg"], "label": "True"} for i in ids]
    )
    scores = task.scores(np.arange(4), np.eye(2)[[1, 0, 1, 1]])
    assert scores == pytest.approx({"accuracy": 3 / 4, "consistency": 2 / 3})


def test_an_id_that_looks_like_a_formula_stays_text(tmp_path):
    assert write_csv(tmp_path / "a.csv", [["=1+1", -0.5]]).read_text() == "'=1+1,-0.5\n"
