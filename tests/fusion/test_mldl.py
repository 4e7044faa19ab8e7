import pytest
import torch

from tests.fusion.oracles import (
    WIDTHS,
    assert_same,
    by_formula,
    every_shape,
    randomised,
    sequences,
    vectors,
)
from uniter.fusion import Padded
from uniter.fusion.base import as_sequence, as_vector
from uniter.fusion.mldl import AttentiveBiLSTM


@pytest.mark.parametrize("name", ["mldl", "mldl_early", "mldl_late"])
def test_the_weights_sum_to_one_and_depend_only_on_the_side_information(name):
    fusion, inputs = randomised(name, WIDTHS, 2, hidden_dim=4), sequences(4)
    weights = fusion.readings(inputs)["weight"]
    torch.testing.assert_close(weights.sum(1), torch.ones(4))
    assert fusion.readings([*sequences(4)[:2], inputs[2]])["weight"].equal(weights)
    assert not fusion.readings([*inputs[:2], sequences(4)[2]])["weight"].allclose(weights)


@pytest.mark.parametrize(
    ("widths", "options", "weighed"), [([3, 5], {}, 2), (WIDTHS, {"fuse_side": True}, 3)]
)
def test_the_side_information_can_be_a_modality_too(widths, options, weighed):
    fusion = randomised("mldl", widths, 2, **options)
    assert fusion.readings(vectors(4, widths))["weight"].shape == (4, weighed)


@every_shape
def test_a_zero_gate_weighs_evenly(batch, width):
    fusion, inputs = randomised("mldl", WIDTHS, width, hidden_dim=width), vectors(batch)
    for parameter in fusion.gate[-1].parameters():
        torch.nn.init.zeros_(parameter)
    u = torch.cat([fusion.projections[m](inputs[m]).tanh() for m in range(2)], 1)
    assert_same(fusion(inputs), fusion.output(u / 2), inputs, fusion.projections, fusion.output)


@every_shape
@pytest.mark.parametrize("name", ["mldl_early", "mldl_late"])
def test_temporal_variants_match_packed_bidirectional_lstms(name, batch, width):
    fusion, inputs = randomised(name, WIDTHS, width, hidden_dim=width), sequences(batch)
    if name == "mldl_late":
        inputs[1:] = *sequences(batch, [5], steps=7), *vectors(batch, [2])
    assert_same(fusion(inputs), by_formula(name, fusion, inputs), inputs, fusion)


def test_early_fusion_repeats_a_vector_and_extends_a_short_stream_with_zeros():
    fusion = randomised("mldl_early", WIDTHS, 2, hidden_dim=3)
    long, short, side = torch.randn(1, 4, 3), torch.randn(1, 2, 5), torch.randn(1, 2)
    mask = torch.ones(1, 4, dtype=torch.bool)
    spelled_out = long, torch.cat([short, 0 * short], 1), side.expand(1, 4, 2)
    torch.testing.assert_close(
        fusion([Padded(long, mask), Padded(short, mask[:, :2]), side]),
        fusion([Padded(values, mask) for values in spelled_out]),
    )


@every_shape
def test_zero_attention_pools_to_the_masked_mean(batch, width):
    lstm, [sequence] = AttentiveBiLSTM(3, width), sequences(batch, [3])
    torch.nn.init.zeros_(lstm.score.weight)
    states = Padded(lstm.forwards(sequence.values)[0], sequence.mask)
    assert_same(lstm(sequence)[:, :width], as_vector(states), [sequence], lstm.forwards)


@every_shape
def test_pooling_one_step_is_the_identity(batch, width):
    lstm, [x] = AttentiveBiLSTM(3, width), vectors(batch, [3])
    states = [direction(x[:, None])[0][:, 0] for direction in (lstm.forwards, lstm.backwards)]
    assert_same(lstm(as_sequence(x)), torch.cat(states, 1), [x], lstm)
