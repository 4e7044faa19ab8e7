"""The synthetic experiments that show each method doing what it claims. `-s` prints figures."""

import pytest
import torch
import torch.nn.functional as F

from tests.fusion.oracles import fit
from uniter.fusion import build_fusion
from uniter.fusion.interactions import leakage, recombine


@pytest.fixture(autouse=True)
def float32(seeded_float64):
    torch.set_default_dtype(torch.float32)


def test_the_gate_of_a_gmu_recovers_the_hidden_switch():
    label, switch = torch.randint(2, (2, 400, 1)).float()
    informative = 4 * label - 2 + 0.5 * torch.randn(2, 400, 2)
    noise = torch.tensor([3, -3]) + 0.5 * torch.randn(2, 400, 2)
    inputs = [noise[0].lerp(informative[0], switch), informative[1].lerp(noise[1], switch)]
    gmu = build_fusion("gmu", [2, 2], 1)
    for parameter in gmu.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    fit(gmu, lambda: F.binary_cross_entropy_with_logits(gmu(inputs), label), 500, 0.05)
    gate = gmu.readings(inputs)["gate"][:, :1]
    correlation = torch.cat([gate, switch], 1).T.corrcoef()[0, 1]
    print(f"correlation {correlation:.5f}")
    assert correlation > 0.99
    assert (gmu(inputs) > 0).equal(label > 0)


@pytest.mark.parametrize("name", ["mldl", "mldl_early", "mldl_late"])
def test_mldl_weighs_the_modality_that_the_side_information_selects(name):
    modalities, selected = torch.randn(3, 600, 2), torch.randint(3, (600,))
    label = (modalities[selected, torch.arange(600), :1] > 0).float()
    inputs = [*modalities, F.one_hot(selected).float()]
    mldl = build_fusion(name, [2, 2, 2, 3], 1, hidden_dim=8)
    fit(mldl, lambda: F.binary_cross_entropy_with_logits(mldl(inputs), label), 200, 0.01)
    weight = mldl.readings(inputs)["weight"].gather(1, selected[:, None]).mean()
    print(f"{name} weight {weight:.3f}")
    assert weight > 0.9


def leakage_after_fitting(name, target):
    inputs, held_out = list(torch.randn(3, 1500, 1)), torch.randn(3, 40, 1)
    wanted = target(*inputs)
    fusion = build_fusion(name, [1, 1, 1], 1, link="identity", hidden_dim=32)
    for stage in range(fusion.stages):
        fusion.stage = stage
        fit(fusion, lambda: fusion.loss(inputs, lambda y: (y - wanted).square()), 300, 0.01)
    assert (fusion(inputs) - wanted).square().mean() < 0.02 * wanted.var()
    # Unless the sample's means are zero, even a perfect pairwise model has a unimodal part.
    centred = list(held_out - held_out.mean(1, keepdim=True))
    return leakage(lambda i: fusion.by_order(recombine(centred, i)), 40, 3, wanted.std().item())


@pytest.mark.parametrize(
    "target",
    [lambda t, v, a: t + v + a, lambda t, v, a: t * v + t * a + v * a],
    ids=["additive", "pairwise"],
)
def test_residual_optimisation_leaks_far_less_than_joint_training(target):
    joint, mro, smro = (leakage_after_fitting(name, target) for name in ("joint", "mro", "smro"))
    print(f"leakage: joint {joint:.3f}, mro {mro:.3f}, smro {smro:.3f}")
    assert max(mro, smro) < joint / 3
