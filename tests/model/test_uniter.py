import pytest
import torch

from uniter import UniterConfig, UniterForPreTraining
from uniter.errors import UniterError


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "feature_size": 6, "num_region_classes": 5}
    return UniterForPreTraining(UniterConfig.from_preset("tiny", **sizes)).eval()


@pytest.fixture
def inputs():
    torch.manual_seed(1)
    return {
        "input_ids": torch.randint(50, (2, 5)),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]),
        "region_features": torch.randn(2, 4, 6),
        "region_boxes": torch.rand(2, 4, 4),
        "region_mask": torch.tensor([[1, 0, 1, 0], [1, 1, 1, 1]]),
    }


def test_padding_anywhere_changes_nothing(model, inputs):
    inputs["region_features"][0, 1] = torch.nan
    together = model.uniter(**inputs)
    for i in range(2):
        text, regions = inputs["attention_mask"][i].bool(), inputs["region_mask"][i].bool()
        alone = model.uniter(
            inputs["input_ids"][i, text][None],
            region_features=inputs["region_features"][i, regions][None],
            region_boxes=inputs["region_boxes"][i, regions][None],
        )
        torch.testing.assert_close(together.text_states[i, text], alone.text_states[0])
        torch.testing.assert_close(together.region_states[i, regions], alone.region_states[0])
        torch.testing.assert_close(together.pooler_output[i], alone.pooler_output[0])
        assert not together.region_states[i, ~regions].any()


def test_either_modality_alone(model, inputs):
    text = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    regions = {name: value for name, value in inputs.items() if name not in text}
    without_regions = model.uniter(**inputs | {"region_mask": torch.zeros(2, 4)})
    without_text = model.uniter(**inputs | {"attention_mask": torch.zeros(2, 5)})
    torch.testing.assert_close(model.uniter(**text).text_states, without_regions.text_states)
    torch.testing.assert_close(model.uniter(**regions).region_states, without_text.region_states)


def test_masked_features_are_hidden_and_the_others_get_gradients(model, inputs):
    masked = torch.tensor([[1, 0, 0, 0], [0, 1, 1, 0]]).bool()
    features = inputs["region_features"].requires_grad_()
    model(**inputs, masked_regions=masked).loss.backward()
    assert features.grad.any(2).equal(inputs["region_mask"].bool() & ~masked)


def test_no_target_gives_zero_loss_not_nan(model, inputs):
    out = model(
        **inputs,
        labels=torch.full((2, 5), -100),
        masked_regions=torch.zeros(2, 4),
        soft_labels=torch.zeros(2, 4, 5),
    )
    assert out.losses == {"mlm": 0, "mrfr": 0, "mrc": 0, "mrc_kl": 0}
    assert model(**inputs).logits["itm"].shape == (2, 2)


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_near_float32(model, inputs, autocast):
    targets = {"labels": inputs["input_ids"], "itm_labels": torch.tensor([1, 1])}
    expected = model(**inputs, **targets).losses
    with torch.autocast("cpu", enabled=autocast):
        actual = (model if autocast else model.bfloat16())(**inputs, **targets).losses
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"region_features": torch.zeros(2, 4, 9)},
            r"\[2, 4, 9\], and this model needs \[2, n, 6\]",
        ),
        ({"region_boxes": torch.zeros(2, 4, 7)}, r"region_boxes .* needs \[2, 4, 4\]"),
        ({"region_boxes": None}, "region_boxes is missing"),
        ({"region_boxes": torch.full((2, 4, 4), 640.0)}, "must be normalised"),
        ({"attention_mask": torch.ones(2, 9)}, r"attention_mask .* needs \[2, 5\]"),
        ({"input_ids": torch.full((2, 5), 50)}, "between 0 and 49"),
        ({"input_ids": torch.ones(2, 600).long(), "attention_mask": None}, "600 tokens"),
        ({"soft_labels": torch.zeros(2, 4, 5)}, "need masked_regions"),
    ],
)
def test_bad_inputs(model, inputs, change, message):
    with pytest.raises(UniterError, match=message):
        model(**inputs | change)
