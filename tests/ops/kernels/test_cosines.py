import numpy as np
import pytest
import torch

from tests.ops.kernels.support import DEVICE, HALVES, ON_GPU, assert_matches, normal
from uniter.batch import Capacity, Layout, to_device
from uniter.objectives import wra
from uniter.ops.kernels.cosines import cosines

pytestmark = pytest.mark.usefixtures("runnable")
SIZES = [(14, 36), (0, 0), (1, 1), (62, 100), (5, 0)] * (80 if ON_GPU else 1)


def padded_layout(sizes):
    text, regions = np.array(sizes).T
    capacity = Capacity.holding(text, regions)
    capacity = capacity._replace(tokens=capacity.tokens + 7, sequences=len(sizes) + 1)
    return to_device(Layout.of(text, regions, capacity), DEVICE)


def assert_is_cosine(layout, states, gradient_size=1.0):
    def reference(states):
        cost, is_word, is_region = wra.costs(states, layout)
        return (1 - cost) * (is_word[:, :, None] & is_region[:, None])

    direction = normal(len(layout.starts), *layout.capacity[-2:]).float() * gradient_size
    assert_matches(lambda x: cosines(x, layout).to(x.dtype), reference, [states], direction)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_matches_reference(dtype):
    layout = padded_layout(SIZES)
    assert_is_cosine(layout, normal(layout.capacity.tokens, 768 if ON_GPU else 64, dtype=dtype), 64)


@pytest.mark.parametrize("size", [(128, 128), (16, 1024), (512, 32)])
def test_the_largest_problems_of_the_ipot_kernel_match_reference(size):
    layout = padded_layout([size])
    assert_is_cosine(layout, normal(layout.capacity.tokens, 64))


def test_a_row_of_zeros_has_cosines_of_zero():
    layout, states = padded_layout([(2, 3)]), normal(12, 64)
    states[0] = 0
    assert torch.equal(cosines(states, layout)[0, 0], torch.zeros(3, device=DEVICE))
