import pytest
import torch

from tests.fusion.oracles import WIDTHS, assert_same, every_shape, randomised, vectors
from uniter.bench import fusion_formulas
from uniter.errors import UniterError
from uniter.fusion import build_fusion


def by_formula(name, fusion, inputs):
    formula = getattr(fusion_formulas, name)(fusion)
    return formula.compute(inputs, *formula.weights)


@every_shape
@pytest.mark.parametrize("name", ["linear_sum", "gmu", "tfn", "lmf"])
@pytest.mark.parametrize("widths", [[3], [1, 1], [3, 5], WIDTHS, [2, 1, 3, 2]])
def test_matches_the_direct_formula(name, widths, batch, width):
    fusion, inputs = randomised(name, widths, width), vectors(batch, widths)
    assert_same(fusion(inputs), by_formula(name, fusion, inputs), inputs, fusion)


def test_slices_of_concat_are_the_inputs():
    inputs = vectors(4)
    slices = build_fusion("concat", WIDTHS, sum(WIDTHS))(inputs).split(WIDTHS, 1)
    for piece, x in zip(slices, inputs, strict=True):
        assert_same(piece, x, inputs)


def test_single_reads_its_modality_alone():
    fusion, inputs = build_fusion("single", [3, 3], 2, modality=1), vectors(4, [3, 3])
    assert_same(fusion(inputs), fusion.projection(inputs[1]), inputs, fusion)


@every_shape
def test_n_modal_gmu_with_opposite_gates_is_the_bimodal_one(batch, width):
    bimodal, inputs = randomised("gmu", [3, 5], width), vectors(batch, [3, 5])
    Z = bimodal.gate.weight
    weights = dict(bimodal.named_parameters()) | {"gate.weight": torch.cat([Z, -Z])}
    n_modal = build_fusion("gmu", [3, 5], width, bimodal=False)
    fused = torch.func.functional_call(n_modal, weights, (inputs,))
    assert_same(fused, bimodal(inputs), inputs, bimodal)


@every_shape
def test_gmu_with_a_zero_gate_is_the_mean(batch, width):
    fusion, inputs = randomised("gmu", [3, 5], width), vectors(batch, [3, 5])
    torch.nn.init.zeros_(fusion.gate.weight)
    first, second = (W(x).tanh() for W, x in zip(fusion.projections, inputs, strict=True))
    assert_same(fusion(inputs), (first + second) / 2, inputs, fusion.projections)


def test_gmu_reads_out_the_mean_gate_of_each_modality():
    fusion, inputs = randomised("gmu", WIDTHS, 2), vectors(4)
    gates = (torch.cat(inputs, 1) @ fusion.gate.weight.T).sigmoid().view(4, 3, 2)
    torch.testing.assert_close(fusion.readings(inputs), {"gate": gates.mean(2)})


def test_the_bimodal_gates_sum_to_one():
    gates = randomised("gmu", [3, 5], 2).readings(vectors(4, [3, 5]))["gate"]
    torch.testing.assert_close(gates[:, 1], 1 - gates[:, 0])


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
    w, b, *factors = fusion_formulas.lmf(fusion).weights
    weights = {"weight": torch.einsum("r,rak,rbk,rck->kabc", w, *factors).contiguous(), "bias": b}
    fused = torch.func.functional_call(build_fusion("tfn", [2, 3, 5], width), weights, (inputs,))
    assert_same(fusion(inputs), fused, inputs, fusion)


@pytest.mark.parametrize("modalities", [2, 6])
def test_lmf_starts_with_unit_variance(modalities):
    widths = [64] * modalities
    deviation = build_fusion("lmf", widths, 768)(vectors(32, widths)).std()
    assert 0.8 < deviation < 1.2
