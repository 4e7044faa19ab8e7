import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.kernels.support import (
    DEVICE,
    HALVES,
    ON_GPU,
    assert_matches,
    normal,
    values_and_gradients,
)
from uniter.ops.kernels.gelu import bias_gelu

pytestmark = pytest.mark.usefixtures("runnable")


def reference(values, bias):
    return F.gelu(values + bias)


def assert_is_gelu(height, width, dtype):
    values, bias = 2 * normal(height, width, dtype=dtype), normal(width, dtype=dtype)
    assert_matches(bias_gelu, reference, [values, bias], normal(height, width, dtype=dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("width", [512, 1536, 3072, 4096])
def test_matches_reference(width, dtype):
    assert_is_gelu(20001 if ON_GPU else 9, width, dtype)


@settings(max_examples=10)
@given(st.integers(0, 12), st.integers(1, 700))
def test_any_shape_matches_reference_in_float32(height, width):
    torch.manual_seed(0)
    assert_is_gelu(height, width, torch.float32)


def test_is_the_erf_form_to_float32s_precision():
    # The tanh form is off by 5e-4.
    values = torch.cat([torch.linspace(-10, 10, 2044), torch.tensor([-6e4, 0, 1e-9, 6e4])])
    values, bias = values.view(4, 512).to(DEVICE), torch.zeros(512, device=DEVICE)
    ones = torch.ones_like(values)
    results = values_and_gradients(bias_gelu, [values, bias], ones)
    expected = values_and_gradients(reference, [values.double(), bias.double()], ones)
    torch.testing.assert_close(results[:2], expected[:2], rtol=0, atol=2e-6, check_dtype=False)


def test_mismatched_bias_is_refused():
    with pytest.raises(ValueError, match=r"\[4, 8\] and \[7\]"):
        bias_gelu(normal(4, 8), normal(7))
