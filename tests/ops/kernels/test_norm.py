import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.kernels.support import (
    DEVICE,
    HALF,
    HALVES,
    ON_GPU,
    assert_drops,
    assert_matches,
    normal,
    values_and_gradients,
)
from uniter.ops.kernels import MAX_NORM_WIDTH, norm
from uniter.ops.kernels.norm import dropout_add_norm

pytestmark = pytest.mark.usefixtures("runnable")
HEIGHT = 20001 if ON_GPU else 5


@pytest.fixture(scope="module", autouse=True)
def several_tiles_to_a_program():
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setattr(norm, "BACKWARD_PROGRAMS", 2)
        yield


def inputs_of(height, width, dtype=HALF):
    shapes = (height, width), (width,), (height, width), (width,), (width,)
    return [normal(*shape, dtype=dtype) for shape in shapes]


def mask_of(height, width, probability):
    """Rows of ones come out positive where kept, unless all of a row was kept."""
    zeros = torch.zeros(height, width, dtype=HALF, device=DEVICE)
    ones, nothing = zeros.new_ones(width), zeros.new_zeros(width)
    torch.manual_seed(1)
    return dropout_add_norm(zeros, ones, zeros, ones, nothing, 1e-5, probability) > -0.01


def assert_is_norm(inputs, probability, eps=1e-12):
    mask = mask_of(*inputs[0].shape, probability)

    def reference(update, bias, residual, weight, norm_bias):
        summed = (update + bias) * mask / (1 - probability) + residual
        return F.layer_norm(summed, weight.shape, weight, norm_bias, eps)

    direction = normal(*mask.shape, dtype=inputs[0].dtype)
    assert_matches(lambda *x: dropout_add_norm(*x, eps, probability), reference, inputs, direction)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("probability", [0, 0.1])
@pytest.mark.parametrize("width", [128, 384, 768, 1024, MAX_NORM_WIDTH])
def test_matches_reference_under_the_same_mask(width, probability, dtype):
    assert_is_norm(inputs_of(HEIGHT, width, dtype), probability)


@settings(max_examples=10)
@given(st.integers(0, 40), st.integers(17, 200), st.sampled_from([0, 0.25]))
def test_any_shape_matches_reference_in_float32(height, width, probability):
    torch.manual_seed(0)
    assert_is_norm(inputs_of(height, width, torch.float32), probability, eps=0.1)


def test_zero_weights_a_large_mean_and_float32_parameters():
    update, bias, residual, weight, norm_bias = inputs_of(HEIGHT, 128)
    weight[::2] = 0
    assert_is_norm([update, bias.float(), residual + 500, weight.float(), norm_bias.float()], 0)


def test_dropout_rate_and_a_mask_for_each_row():
    mask = mask_of(64, 128, 0.3)
    assert_drops(mask, 0.3)
    assert len(mask.unique(dim=0)) == 64


def test_gradients_are_the_same_on_every_run():
    inputs, direction = inputs_of(HEIGHT, 768), normal(HEIGHT, 768)
    first, second = (
        values_and_gradients(lambda *x: dropout_add_norm(*x, 1e-12, 0.1), inputs, direction)
        for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_backward_keeps_one_matrix_and_inference_gives_the_same():
    inputs, sizes = [tensor.requires_grad_() for tensor in inputs_of(8, 128)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
        output = dropout_add_norm(*inputs, 1e-12, 0.1)
    assert sum(sizes) < 1.2 * output.nbytes
    trained = dropout_add_norm(*inputs, 1e-12, 0)
    with torch.no_grad():
        torch.testing.assert_close(dropout_add_norm(*inputs, 1e-12, 0), trained)


@pytest.mark.parametrize("shortened", range(5))
def test_mismatched_shapes_are_refused(shortened):
    inputs = inputs_of(4, 32)
    inputs[shortened] = inputs[shortened][1:]
    with pytest.raises(ValueError, match="must"):
        dropout_add_norm(*inputs, 1e-12, 0)


def test_too_wide_a_row_is_refused():
    with pytest.raises(ValueError, match=str(MAX_NORM_WIDTH)):
        dropout_add_norm(*inputs_of(1, MAX_NORM_WIDTH + 1), 1e-12, 0)
