import torch

from tests.fusion.oracles import WIDTHS, assert_same, every_shape, randomised, vectors
from uniter.fusion import build_fusion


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
