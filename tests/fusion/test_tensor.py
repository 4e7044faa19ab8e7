import pytest
import torch

from tests.fusion.oracles import WIDTHS, assert_same, by_formula, every_shape, randomised, vectors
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
