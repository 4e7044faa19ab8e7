"""Against what the original UNITER code computed from a tiny random checkpoint, in float32."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from uniter import UniterForPreTraining, UniterModel
from uniter.model.checkpoint import Checkpoint
from uniter.tasks.registry import TASKS, trained_task

PARITY = Path(__file__).parent / "parity"
CASES = load_file(PARITY / "cases.safetensors")
INPUTS = {
    name: CASES[name]
    for name in ("input_ids", "attention_mask", "region_features", "region_boxes", "region_mask")
}
REGIONS = {"masked_regions": CASES["mrm.masked_regions"], "soft_labels": CASES["mrm.soft_labels"]}
TARGETS = {
    "mlm": {"input_ids": CASES["mlm.input_ids"], "labels": CASES["mlm.labels"]},
    "mrfr": REGIONS,
    "mrc": REGIONS,
    "mrc_kl": REGIONS,
    "itm": {"itm_labels": CASES["itm.labels"]},
    "wra": {"itm_labels": CASES["itm.labels"]},
}
PREDICTIONS = {"mrfr": "mrfr.predictions", "mrc_kl": "mrc.logits", "wra": "wra.distances"}


def assert_matches(actual, name):
    expected = CASES[f"out.{name}"]
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= 1e-4 * expected.norm(), name


def test_states():
    out = UniterModel.from_pretrained(PARITY / "pretraining.pt")(**INPUTS)
    assert_matches(out.text_states, "text_states")
    assert_matches(out.region_states, "region_states")
    assert_matches(out.pooler_output, "pooled")


@pytest.mark.parametrize("objective", TARGETS)
def test_predictions_loss_and_gradients(objective):
    model = UniterForPreTraining.from_pretrained(PARITY / "pretraining.pt")
    out = model(**INPUTS | TARGETS[objective])
    assert_matches(out.logits[objective], PREDICTIONS.get(objective, f"{objective}.logits"))
    assert_matches(out.losses[objective], f"{objective}.loss")

    out.losses[objective].backward()
    query_bias = model.uniter.encoder.layer[0].qkv.bias.grad.chunk(3)[0]
    assert_matches(query_bias, f"{objective}.grad.uniter.encoder.layer.0.attention.self.query.bias")
    projection = model.uniter.img_embeddings.img_linear.weight.grad
    assert_matches(projection, f"{objective}.grad.uniter.img_embeddings.img_linear.weight")


def test_total_loss_weighs_wra_by_a_tenth():
    model = UniterForPreTraining.from_pretrained(PARITY / "pretraining.pt")
    out = model(**INPUTS | TARGETS["itm"])
    assert set(out.losses) == {"itm", "wra"}
    torch.testing.assert_close(out.loss, CASES["out.itm.loss"] + 0.1 * CASES["out.wra.loss"])


def head_inputs(name):
    if name.startswith("nlvr2"):
        variant = "triplet" if name.endswith("triplet") else "pair"
        return INPUTS | {"region_type_ids": CASES[f"nlvr2_{variant}.region_type_ids"]}
    return INPUTS | ({"token_type_ids": CASES["vcr.token_type_ids"]} if name == "vcr" else {})


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("vqa", "vqa"),
        ("retrieval", "retrieval"),
        ("nlvr2_triplet", "nlvr2"),
        ("nlvr2_pair", "nlvr2"),
        ("nlvr2_pair_attn", "nlvr2"),
        ("vcr", "vcr"),
        ("referring_mlp1", "referring"),
        ("referring_mlp2", "referring"),
    ],
)
def test_finetuned_checkpoints_are_recognised_match_and_survive_saving(
    name, task, tmp_path, caplog
):
    assert trained_task(Checkpoint.read(PARITY / f"{name}.pt")) == task
    model_class = TASKS[task].model_class
    model_class.from_pretrained(PARITY / f"{name}.pt").save_pretrained(tmp_path)
    assert "untrained" not in caplog.text
    logits = model_class.from_pretrained(tmp_path)(**head_inputs(name)).logits
    if task == "referring":
        real = CASES["region_mask"].bool()
        assert (logits[~real] == -10000).all()
        # Or the padding would make up nearly all of the norm.
        torch.testing.assert_close(logits[real], CASES[f"out.{name}.scores"][real])
    output = "logits" if f"out.{name}.logits" in CASES else "scores"
    assert_matches(logits[:, 1:] if task == "vcr" else logits, f"{name}.{output}")


def test_snli_ve_is_vqas_head_with_three_outputs(tmp_path):
    tensors = torch.load(PARITY / "vqa.pt")
    tensors |= {name: tensors[name][:3] for name in ("vqa_output.3.weight", "vqa_output.3.bias")}
    torch.save(tensors, tmp_path / "ve.pt")
    assert trained_task(Checkpoint.read(tmp_path / "ve.pt")) == "snli-ve"
    labels = torch.tensor([0, 2, 1, 1])
    out = TASKS["snli-ve"].model_class.from_pretrained(tmp_path / "ve.pt")(**INPUTS, labels=labels)
    expected = CASES["out.vqa.logits"][:, :3]
    torch.testing.assert_close(out.logits, expected)
    per_answer = torch.nn.BCEWithLogitsLoss()(expected, torch.eye(3)[labels])
    torch.testing.assert_close(out.loss, 3 * per_answer)


def test_a_new_ranking_head_is_the_itm_match_logit():
    model = TASKS["retrieval"].model_class.from_pretrained(PARITY / "pretraining.pt")
    torch.testing.assert_close(model(**INPUTS).logits, CASES["out.itm.logits"][:, 1:])


@pytest.mark.parametrize(
    ("task", "rows", "words"), [("nlvr2", [0, 1, 1], 160), ("vcr", [0, 1, 0, 0], 241)]
)
def test_new_token_types_start_as_the_originals_do(task, rows, words):
    before = UniterModel.from_pretrained(PARITY / "pretraining.pt").embeddings
    after = TASKS[task].model_class.from_pretrained(PARITY / "pretraining.pt").uniter.embeddings
    assert after.token_type_embeddings.weight.equal(before.token_type_embeddings.weight[rows])
    assert after.word_embeddings.weight[:160].equal(before.word_embeddings.weight)
    assert len(after.word_embeddings.weight) == words
