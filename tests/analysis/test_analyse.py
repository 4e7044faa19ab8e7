import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.runs import finetune
from uniter import UniterForClassification
from uniter.analysis.analyse import analyse, recombine_in_encoder, recombine_in_fusion
from uniter.batch import Vectors
from uniter.cli.main import main
from uniter.train.evaluate import evaluate, open_evaluation


@pytest.fixture
def trained(problems, tmp_path):
    """The model, examples and features, as `analyse` takes them."""

    def trained(task, *overrides):
        assert finetune(problems.config(task), tmp_path, *overrides) == 0
        features = None if "data.features=[]" in overrides else problems.folder / "features"
        return tmp_path / "model", problems.folder / task, features

    return trained


def test_a_plain_model_that_needs_both_modalities_loses_its_accuracy_to_emap(trained):
    # Each choice must be compared with the image, which no additive model can do.
    arguments = trained("vcr", "steps=400", "examples_per_step=8")
    interactions = analyse(*arguments, count=24, precision="fp32")["interactions"]
    assert interactions["scores"]["full model"]["q_a"] > 0.9
    assert interactions["scores"]["unimodal (EMAP)"]["q_a"] < 0.65
    assert interactions["variance"]["bimodal"] > 0.5


def test_a_model_that_reads_only_the_image_is_its_own_emap(trained):
    arguments = trained(
        "regression", "fusion={name: single, states: separate, options: {modality: 1}}"
    )
    interactions = analyse(*arguments, precision="fp32")["interactions"]
    assert interactions["variance"]["unimodal"] == pytest.approx(1)
    scores = evaluate(*arguments, precision="fp32")
    assert interactions["scores"]["unimodal (EMAP)"] == pytest.approx(scores, rel=1e-3)


@pytest.mark.parametrize("task", ["vcr", "retrieval"])
def test_recombining_encoded_modalities_equals_encoding_recombined_ones(trained, task):
    settings = ["steps=1", "fusion={name: gmu, states: separate, vectors: [sound]}"]
    saved = open_evaluation(*trained(task, *settings), precision="fp32")
    examples, indices = np.arange(0, 90, 10), torch.randint(9, (30, 3))
    early, late = (
        method(saved.model.eval(), saved.task, examples)(indices)
        for method in (recombine_in_encoder, recombine_in_fusion)
    )
    torch.testing.assert_close(early, late)


def test_the_command_gives_tables_and_plots_of_gates_by_label(trained, tmp_path, capsys):
    model, examples, _ = trained(
        "classification", "data.features=[]", "fusion={name: moe_tied, width: 8}"
    )
    assert main(["analyse", str(model), f"--examples={examples}", f"--out={tmp_path}/seen"]) == 0
    assert "| unimodal (EMAP) |" in capsys.readouterr().out
    gates = json.loads((tmp_path / "seen" / "analysis.json").read_text())["readings"]["gate"]
    assert set(gates) == {"red", "green", "blue", "white"}
    rows = pq.read_table(examples, filters=[("split", "=", "test"), ("label", "=", "red")])
    sound = np.stack([np.mean(steps, 0) for steps in rows["vectors/sound"].to_pylist()])
    inputs = {"noise": rows["vectors/noise"].to_pylist(), "sound": sound}
    head = UniterForClassification.from_pretrained(model).fusion
    vectors = {name: Vectors.of(torch.tensor(values).float()) for name, values in inputs.items()}
    expected = head.method.readings(head.standardised(vectors, torch.float32))["gate"].mean(0)
    assert list(gates["red"].values()) == pytest.approx(expected.tolist(), abs=0.01)
    assert all(
        Image.open(tmp_path / "seen" / f"{name}.png").size for name in ("gate", "interactions")
    )


def test_nlvr2_has_three_modalities(trained):
    interactions = analyse(*trained("nlvr2", "steps=2", "fusion.name=mro"), count=6)["interactions"]
    assert interactions["modalities"] == ["text", "left", "right"]
    assert list(interactions["variance"]) == ["unimodal", "bimodal", "trimodal"]


def test_referring_expressions_have_gates_only(trained):
    analysis = analyse(*trained("referring", "steps=2", "fusion.name=gmu"))
    assert list(analysis) == ["readings"]
    assert sum(analysis["readings"]["gate"]["all"].values()) == pytest.approx(1, abs=0.01)
