"""A subclass of a task, under another name, does all that its parent does."""

import pytest

from tests.inference.predict.test_tasks import rows_of
from tests.runs import finetune, log_lines
from uniter import PhotoSearch, Predictor
from uniter.errors import UniterError
from uniter.inference.explain import explain
from uniter.tasks.registry import TASKS
from uniter.train.evaluate import evaluate


def all_it_does(problems, parent, name, run):
    settings = ["steps=2", "examples_per_step=4", "log_every=1", "data.validation_split=null"]
    assert finetune(problems.config(parent), run, f"task.name={name}", *settings) == 0
    predictor, [_, examples] = Predictor.from_pretrained(run / "model"), rows_of(problems, parent)
    assert predictor.task == name
    results = {
        "losses": [line[f"train/{name}/loss"] for line in log_lines(run, "train")],
        "predictions": predictor.batch(examples[:3]),
        "explanation": explain(predictor, **examples[0]).plan.tolist(),
        "card": (run / "model" / "README.md").read_text().replace(f'"{name}"', ""),
    }
    features = problems.folder / "features"
    if parent == "retrieval":
        results["hits"] = PhotoSearch(predictor, features)("red cat").hits
        results["scores"] = evaluate(run / "model", problems.folder / parent, features)
    else:
        with pytest.raises(UniterError, match="cannot search"):
            PhotoSearch(predictor, features)
    return results


@pytest.mark.parametrize("parent", list(TASKS))
def test_a_renamed_task_equals_its_parent(parent, problems, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "mine", type("Mine", (TASKS[parent],), {}))
    expected = all_it_does(problems, parent, parent, tmp_path / "parent")
    assert len(expected["losses"]) == 2
    assert all_it_does(problems, parent, "mine", tmp_path / "mine") == expected
