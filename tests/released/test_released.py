"""What commit 6f5ebca wrote still opens, resumes and answers as it did. See write.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.inference.search.photos import Reader, draw
from uniter import PhotoSearch, Predictor
from uniter.cli.main import main
from uniter.data.examples import open_examples
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.extract import extract
from uniter.files import read_json
from uniter.train.evaluate import evaluate

FILES = Path(__file__).with_name("files")
ANSWERS = read_json(FILES / "answers.json")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "project"))


def approximately(rows):
    return [pytest.approx(row, abs=1e-4) for row in rows]


@pytest.mark.parametrize(
    ("command", "name"), [("pretrain", "pretrain"), ("finetune", "vqa"), ("finetune", "retrieval")]
)
def test_an_interrupted_run_ends_as_it_did(command, name, capsys):
    assert main([command, f"{name}.yaml"]) == 0
    assert "Resuming from" in capsys.readouterr().err
    ours, theirs = Path("runs", name, "checkpoints/4"), Path("last", name)
    weights = [load_file(folder / "model.safetensors") for folder in (ours, theirs)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    configs = [read_json(folder / "config.json") for folder in (ours, Path("models", name))]
    assert configs[0].get("id2label") == configs[1].get("id2label")


def test_a_finished_run_is_known_and_refuses_other_inputs(capsys):
    shutil.copytree("models/vqa", "runs/vqa/model")
    assert main(["finetune", "vqa.yaml"]) == 0
    assert "finished already" in capsys.readouterr().err
    shutil.copytree("store", "other")
    for change in "seed=1", "data.examples=captions", "data.features=other":
        assert main(["finetune", "vqa.yaml", change]) == 1
        assert f"\n  {change.partition('=')[0]}: " in capsys.readouterr().err
    manifest = read_json(path := Path("store/manifest.json"))
    path.write_text(json.dumps(manifest | {"detector": {"name": "other"}}))
    assert main(["finetune", "vqa.yaml"]) == 1
    assert "store holds other features" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "table"), [("vqa", "questions"), ("retrieval", "captions")])
def test_a_model_scores_as_it_did(name, table):
    expected = ANSWERS["scores"][name]
    scores = evaluate(f"models/{name}", table, "store", "val")
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_a_model_answers_as_it_did():
    predictor = Predictor.from_pretrained("models/vqa", "cpu", detector=Reader())
    assert predictor("photos/red/0.png", "which grade") == approximately(ANSWERS["prediction"])


def test_an_index_is_searched_without_detecting_again():
    predictor = Predictor.from_pretrained("models/retrieval", "cpu", detector=(reader := Reader()))
    hits = PhotoSearch(predictor, "photos", "index")("red cat dog").hits
    assert (hits, reader.seen) == (approximately(ANSWERS["hits"]), 0)


def test_the_same_import_holds_out_the_same_photos():
    assert main(["import", "captions", "captions.csv", "--out", "again", "--holdout", "0.3"]) == 0
    before, now = (open_examples(Path(name)).read() for name in ("captions", "again"))
    assert now.select(before.column_names).to_pylist() == before.to_pylist()


def test_a_store_is_extended_and_notices_a_replaced_photo():
    draw(Path("photos/new.png"), "red hen")
    summary = extract("photos", "store", Reader())
    assert (summary.extracted, summary.already_stored, len(FeatureStore("store"))) == (1, 12, 13)
    draw(Path("photos/red/0.png"), "blue cow hen")
    with pytest.raises(UniterError, match=r"^red/0.png in photos is not the photo"):
        extract("photos", "store", Reader())
