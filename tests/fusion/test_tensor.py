import pytest
import torch

from tests.fusion.oracles import (
    WIDTHS,
    assert_same,
    by_formula,
    every_shape,
    fit,
    randomised,
    vectors,
)
from uniter import UniterConfig, UniterForClassification
from uniter.bench.fusion import FORMULAS
from uniter.errors import UniterError
from uniter.fusion import build_fusion


def test_tfn_appends_the_one():
    fusion = build_fusion("tfn", [1, 1], 4)
    fusion.load_state_dict({"weight": torch.eye(4).view(4, 2, 2), "bias": torch.zeros(4)})
    assert fusion([torch.tensor([[2.0]]), torch.tensor([[3.0]])]).tolist() == [[6, 2, 3, 1]]


@pytest.mark.parametrize(("width", "split"), [(1, 2), (6, 1), (40, 0)])
def test_tfn_builds_more_of_the_product_as_its_output_widens(width, split):
    fusion, inputs = randomised("tfn", WIDTHS, width), vectors(4)
    assert fusion.split == split
    assert_same(fusion(inputs), by_formula("tfn", fusion, inputs), inputs, fusion)


def test_tfn_projects_only_its_wide_inputs():
    fusion, inputs = randomised("tfn", WIDTHS, 2, max_width=3), vectors(4)
    assert fusion.weight.shape == (2, 3, 4, 4)
    narrow = [inputs[0], fusion.projections[1](inputs[1]), inputs[2]]
    assert_same(fusion(inputs), by_formula("tfn", fusion, narrow), inputs, fusion)


def test_a_tfn_too_large_for_memory_is_refused():
    message = r"769 x 769 x 769 x 768 = 349,253,075,712 weights.* 5,204.3 GiB.*`max_width`.*`lmf`"
    with torch.device("meta"):
        with pytest.raises(UniterError, match=message):
            build_fusion("tfn", [768] * 3, 768, max_width=768)
        build_fusion("tfn", [768] * 3, 768, max_width=768, memory_gib=6000)


@every_shape
def test_lmf_is_a_tfn_with_low_rank_weights(batch, width):
    fusion, inputs = randomised("lmf", [2, 3, 5], width, rank=3), vectors(batch, [2, 3, 5])
    w, b, *factors = FORMULAS["lmf"](fusion).weights
    weights = {"weight": torch.einsum("r,rak,rbk,rck->kabc", w, *factors).contiguous(), "bias": b}
    fused = torch.func.functional_call(build_fusion("tfn", [2, 3, 5], width), weights, (inputs,))
    assert_same(fusion(inputs), fused, inputs, fusion)


@pytest.mark.parametrize("modalities", [2, 6])
def test_lmf_starts_with_unit_variance(modalities):
    widths = [64] * modalities
    deviation = build_fusion("lmf", widths, 768)(vectors(32, widths)).std()
    assert 0.8 < deviation < 1.2


@pytest.mark.parametrize("name", ["tfn", "lmf"])
@pytest.mark.parametrize("widths", [[3], [3, 5], WIDTHS, [2] * 6])
def test_starts_as_a_sum_of_every_modality(name, widths):
    fusion, inputs = build_fusion(name, widths, 3), vectors(4, widths)
    alone = [fusion([x * (i == m) for i, x in enumerate(inputs)]) for m in range(len(widths))]
    assert all(term.any() for term in alone)
    torch.testing.assert_close(fusion(inputs), sum(alone))


@pytest.mark.parametrize("name", ["tfn", "lmf"])
def test_still_learns_a_product(name):
    fusion, (a, b) = build_fusion(name, [1, 1], 1), torch.randn(2, 64, 1)
    fit(fusion, lambda: (fusion([a, b]) - a * b).square(), steps=300, rate=0.03)
    assert (fusion([a, b]) - a * b).square().mean() < 0.01


def test_lmf_stays_near_a_sum_while_it_fits_one():
    fusion, (a, b) = build_fusion("lmf", [32, 32], 4), torch.randn(2, 64, 32)
    fit(fusion, lambda: (fusion([a, b]) - a[:, :4] - b[:, :4]).square(), steps=150, rate=0.01)
    a, b = torch.randn(2, 200, 32)
    product = fusion([a, b]) - fusion([a, 0 * b]) - fusion([0 * a, b]) + fusion([0 * a, 0 * b])
    assert product.std() < 0.1 * fusion([a, b]).std()


@pytest.mark.parametrize(
    ("widths", "output_dim", "multiplier"),
    [([384, 2048], 256, 1 / 1024), ([31, 31], 62, 1 / 64), ([31, 31], 8, 1), ([1, 1], 8, 1)],
)
def test_tfn_slows_a_large_tensor_unless_inputs_depend_on_it(widths, output_dim, multiplier):
    with torch.device("meta"):
        assert build_fusion("tfn", widths, output_dim).rate_multiplier == multiplier


@pytest.mark.parametrize("name", ["tfn", "lmf"])
def test_loading_keeps_the_saved_weights(name, tmp_path):
    units = [{"name": key, "mean": [0, 0], "deviation": [1, 1]} for key in "ab"]
    fusion = {"name": name, "states": None, "width": 4, "vectors": units}
    saved = UniterForClassification(UniterConfig(fusion=fusion)).float()
    for parameter in saved.parameters():
        torch.nn.init.normal_(parameter)
    saved.save_pretrained(tmp_path)
    loaded = UniterForClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
