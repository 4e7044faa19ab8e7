import pytest
import torch

from tests.fusion.oracles import WIDTHS, assert_same, every_shape, randomised, vectors
from uniter.fusion import build_fusion

LINKS = {"sigmoid": torch.sigmoid, "softmax": lambda x: x.softmax(-1), "identity": lambda x: x}

every_link = pytest.mark.parametrize("link", LINKS)


def small(name, width, link):
    return randomised(name, WIDTHS, width, link=link, hidden_dim=4)


def averaged(*logits):
    fusion = build_fusion("average_probability", [1, 1], 1)
    fusion.experts = torch.nn.ModuleList([torch.nn.Identity()] * 2)
    return fusion([torch.tensor([[logit]]) for logit in logits])


def test_probabilities_are_averaged_and_not_logits():
    assert averaged(*torch.tensor([0.9, 0.5]).logit()).sigmoid().item() == pytest.approx(0.7)


@pytest.mark.parametrize("logit", [-900.0, 900.0])
def test_certain_experts_do_not_overflow(logit):
    assert averaged(logit, logit).item() == pytest.approx(logit)


@every_shape
@every_link
@pytest.mark.parametrize("name", ["moe_tied", "moe_untied"])
def test_predictions_are_the_gated_sum_of_the_experts(name, link, batch, width):
    fusion, inputs = small(name, width, link), vectors(batch)
    gates = fusion.gate(torch.cat(inputs, 1)).view(batch, 3, -1).softmax(1)
    expected = sum(gates[:, m] * LINKS[link](fusion.experts[m](inputs[m])) for m in range(3))
    logits = fusion(inputs)
    if link == "softmax":
        assert_same(logits.exp(), expected / expected.sum(1, keepdim=True), inputs, fusion)
    else:
        assert_same(LINKS[link](logits), expected, inputs, fusion)
    torch.testing.assert_close(fusion.readings(inputs), {"gate": gates.mean(2)})


@every_shape
@every_link
def test_a_zero_gate_gives_average_probability(link, batch, width):
    average, inputs = small("average_probability", width, link), vectors(batch)
    tied = build_fusion("moe_tied", WIDTHS, width, link=link)
    tied.experts = average.experts
    assert_same(tied(inputs), average(inputs), inputs, average)


@every_shape
@every_link
def test_one_gate_repeated_for_every_label_is_tied(link, batch, width):
    tied, inputs = small("moe_tied", width, link), vectors(batch)
    weights = {
        name: weight.repeat_interleave(width, 0) if name.startswith("gate") else weight
        for name, weight in tied.named_parameters()
    }
    untied = torch.func.functional_call(small("moe_untied", width, link), weights, (inputs,))
    assert_same(untied, tied(inputs), inputs, tied)


def test_averaged_experts_train_as_separate_models():
    def pair_losses(logits):
        return logits.view(-1, 2).logsumexp(1)

    fusion, inputs = small("average_probability", 1, "sigmoid"), vectors(4)
    separate = sum(pair_losses(fusion.experts[m](inputs[m])) for m in range(3))
    assert_same(fusion.loss(inputs, pair_losses), separate, inputs, fusion)
