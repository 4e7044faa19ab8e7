"""Against what the original UNITER code computed from a tiny random checkpoint, in float32."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from uniter import UniterForPreTraining, UniterModel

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
