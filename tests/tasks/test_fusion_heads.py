"""Fusions in the place of each task's head, and on ready vectors alone."""

import pytest
import torch
from safetensors.torch import load_file

from tests.runs import finetune, log_lines, weights
from uniter import UniterConfig, UniterForClassification, UniterForReferringExpressions
from uniter.files import read_json
from uniter.fusion import FUSIONS
from uniter.train.evaluate import evaluate

VECTORS_ONLY = ["data.features=[]", "fusion.width=16"]


def learns(problems, output, task, *overrides, features="features"):
    """Returns the test scores, after checking that the reloaded model scores as in training."""
    assert finetune(problems.config(task), output, *overrides) == 0
    data = problems.folder / task, features and problems.folder / features
    reloaded = evaluate(output / "model", *data, "val", precision="fp32")
    in_training = log_lines(output, "validation")[-1]
    assert reloaded == pytest.approx({key: in_training[f"{task}/{key}"] for key in reloaded})
    return evaluate(output / "model", *data, "test", precision="fp32")


@pytest.mark.parametrize(
    ("task", "overrides", "metric"),
    [
        ("vqa", ["steps=80"], "accuracy"),
        ("retrieval", ["steps=200", "fusion.vectors=[noise]"], "image_r@10"),
        ("nlvr2", ["steps=200", "fusion.vectors=[noise]"], "accuracy"),
        ("snli-ve", ["steps=100"], "accuracy"),
        ("vcr", ["steps=300", "examples_per_step=8", "fusion.vectors=[sound]"], "q_a"),
        ("referring", ["steps=200", "fusion.vectors=[noise]"], "accuracy"),
        ("classification", ["steps=80", "fusion.states=separate"], "accuracy"),
        ("multilabel", ["steps=100"], "samples_f1"),
        ("regression", ["steps=80"], "correlation"),
    ],
)
def test_gmu_learns_in_every_task(problems, tmp_path, task, overrides, metric):
    assert learns(problems, tmp_path, task, "fusion.name=gmu", *overrides)[metric] >= 0.9
    assert not any("_output." in name and "uniter" not in name for name in weights(tmp_path))


@pytest.mark.parametrize("name", FUSIONS)
def test_every_fusion_learns_from_ready_vectors_alone(problems, tmp_path, name):
    # Side information comes last, and `single` takes the first.
    settings = [f"fusion.name={name}", "fusion.vectors=[sound, noise]", "steps=80", *VECTORS_ONLY]
    assert learns(problems, tmp_path, "classification", *settings, features=None)["accuracy"] >= 0.9
    assert all(key.startswith("fusion.") for key in weights(tmp_path))


@pytest.mark.parametrize("task", ["vqa", "retrieval", "nlvr2", "vcr", "referring", "regression"])
@pytest.mark.parametrize("name", ["mro", "moe_tied"])
def test_decision_fusions_train_under_each_kind_of_loss(problems, tmp_path, task, name):
    settings = [f"fusion.name={name}", "steps=40", "log_every=10", "examples_per_step=9"]
    settings += ["data.validation_split=null", "precision=bf16"]
    if (task, name) == ("retrieval", "mro"):  # its additive heads cannot rank, so it starts slowly
        assert finetune(problems.config(task), tmp_path / "bf16", *settings, "steps=2") == 0
        settings += ["steps=240", "log_every=30", "examples_per_step=32", "precision=fp32"]
    assert finetune(problems.config(task), tmp_path / "run", *settings) == 0
    losses = [line[f"train/{task}/loss"] for line in log_lines(tmp_path / "run", "train")]
    assert losses[-1] < losses[0]
    states = read_json(tmp_path / "run" / "model" / "config.json")["fusion"]["states"]
    assert states == ("separate" if name == "mro" else "joint")


def test_sequential_mro_leaves_finished_stages_bit_identical(problems, tmp_path):
    settings = ["fusion.name=smro", "steps=20", "save_every=10", "model.dropout=0.1"]
    assert finetune(problems.config("vqa"), tmp_path, *settings) == 0
    first, second = (load_file(tmp_path / f"checkpoints/{n}/model.safetensors") for n in (10, 20))
    model = UniterForClassification.from_pretrained(tmp_path / "model")
    moved = {name for name in first if not first[name].equal(second[name])}
    assert moved == {name for name in first if model.stage_of(name) == 1} != set()


def test_a_tfn_trains_its_tensor_slowly_and_its_projections_at_the_full_rate(problems, tmp_path):
    settings = ["fusion={name: tfn, width: 4, options: {max_width: 15}}", "steps=2", "save_every=1"]
    assert finetune(problems.config("vqa"), tmp_path, *settings) == 0
    first, second = (load_file(tmp_path / f"checkpoints/{n}/model.safetensors") for n in (1, 2))
    names = "fusion.method.weight", "fusion.method.projections.0.weight"
    tensor, projection = ((second[name] - first[name]).abs().max().item() for name in names)
    assert tensor / projection == pytest.approx(1 / 16, rel=0.2)


def small_model(model_class, **fusion):
    torch.manual_seed(0)
    config = UniterConfig.from_preset("tiny", vocab_size=20, feature_size=4, fusion=fusion)
    return model_class(config).eval()


def small_inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "input_ids": torch.randint(20, (2, 5), generator=generator),
        "region_features": torch.randn(2, 3, 4, generator=generator),
        "region_boxes": torch.rand(2, 3, 4, generator=generator),
    }


@pytest.mark.parametrize(("states", "mixes"), [("joint", True), ("separate", False)])
def test_separate_states_keep_the_image_out_of_the_text(states, mixes):
    model = small_model(UniterForClassification, name="single", states=states)
    other_image = small_inputs(1) | {"input_ids": small_inputs(0)["input_ids"]}
    assert model(**small_inputs(0)).logits.equal(model(**other_image).logits) != mixes


def test_a_new_fusion_has_its_own_initialisation_also_on_a_loaded_encoder(tmp_path):
    built = small_model(UniterForClassification, name="lmf")
    built.uniter.save_pretrained(tmp_path)
    loaded = UniterForClassification.from_pretrained(tmp_path)
    alone = FUSIONS["lmf"]([128, 128], 128)
    for model in (built, loaded):
        for ours, plain in zip(model.fusion.method.parameters(), alone.parameters(), strict=True):
            assert ours.square().mean().item() == pytest.approx(
                plain.square().mean().item(), rel=0.3
            )


def test_the_padded_call_takes_vectors_and_gaps_in_the_regions():
    vectors = [{"name": "sound", "mean": [0, 0], "deviation": [1, 2]}]
    model = small_model(UniterForReferringExpressions, name="gmu", vectors=vectors)
    inputs, sound = small_inputs(0), {"sound": torch.randn(2, 2)}
    mask = torch.tensor([[1, 0, 1], [1, 0, 1]])
    with_gap = model(**inputs, region_mask=mask, vectors=sound, labels=torch.tensor([2, 0]))
    closed = {k: v[:, [0, 2]] if "region" in k else v for k, v in inputs.items()}
    without = model(**closed, vectors=sound, labels=torch.tensor([1, 0]))
    torch.testing.assert_close(with_gap.logits[:, [0, 2]], without.logits)
    torch.testing.assert_close(with_gap.loss, without.loss)
    with pytest.raises(ValueError, match="needs vectors named 'sound', 2 wide"):
        model(**inputs)


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("vqa", ["fusion.name=gnu"], "does not exist"),
        ("vqa", ["fusion.name=lmf", "fusion.options.ranc=2"], "ranc"),
        ("vqa", ["fusion.name=gmu", "fusion.vectors=[smell]"], "no vectors named 'smell'"),
        ("vqa", ["data.features=[]"], "or set fusion.name"),
        ("retrieval", ["fusion.name=gmu", *VECTORS_ONLY], "data.features is missing"),
        ("nlvr2", ["fusion.name=gmu", "task.variant=triplet"], "task.variant=pair"),
    ],
)
def test_bad_settings(problems, tmp_path, capsys, task, overrides, message):
    assert finetune(problems.config(task), tmp_path, *overrides) == 1
    assert message in capsys.readouterr().err
