import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.kernels.support import DEVICE, HALVES, ON_GPU, assert_matches, normal
from uniter.batch import Capacity, Layout, to_device
from uniter.objectives import wra
from uniter.ops.ipot import reference_ipot
from uniter.ops.kernels import ipot_fits
from uniter.ops.kernels.ipot import cosines, ipot

pytestmark = pytest.mark.usefixtures("runnable")
SIZES = [(14, 36), (0, 0), (1, 1), (62, 100), (5, 0)] * (80 if ON_GPU else 1)


def problems_of(sizes, height, width):
    x, y = (F.normalize(normal(len(sizes), k, 4).float(), dim=2) for k in (height, width))
    m, n = torch.tensor(sizes, device=DEVICE).T[:, :, None]
    places = torch.arange(max(height, width), device=DEVICE)
    return 1 - x @ y.mT, places[:height] < m, places[:width] < n


def assert_is_ipot(sizes, height, width):
    costs, *masks = problems_of(sizes, height, width)
    expected = torch.zeros_like(costs)
    for i, (m, n) in enumerate(sizes):
        if m and n:
            expected[i, :m, :n] = reference_ipot(costs[i, :m, :n].double())
    plans = ipot(costs.requires_grad_(), *masks)
    assert not plans.requires_grad
    torch.testing.assert_close(plans, expected, rtol=1e-4, atol=1e-8)


def test_matches_reference_on_each_side_of_the_quarter_tile():
    sizes = [(14, 36), (32, 64), (33, 64), (32, 65), (62, 100), (1, 1), (0, 5), (40, 0), (0, 0)]
    assert_is_ipot(sizes * (45 if ON_GPU else 1), 62, 100)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (128, 128), (16, 1024), (512, 32)])
def test_extreme_sizes_match_reference(height, width):
    assert_is_ipot([(height, width)], height, width)


@settings(max_examples=25 if ON_GPU else 5)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 70)), min_size=1, max_size=2))
def test_any_sizes_match_reference(sizes):
    torch.manual_seed(0)
    assert_is_ipot(sizes, *(max(*side, 1) for side in zip(*sizes, strict=True)))


def test_what_it_does_not_take_is_refused():
    assert ipot_fits(62, 256) and not ipot_fits(65, 129)
    with pytest.raises(ValueError, match="65 x 129"):
        ipot(*problems_of([(1, 1)], 65, 129))
    costs, rows, columns = problems_of([(1, 1)], 4, 5)
    with pytest.raises(ValueError, match="float16"):
        ipot(costs.half(), rows, columns)
    with pytest.raises(ValueError, match="masks"):
        ipot(costs, columns, rows)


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
def test_cosines_match_reference(dtype):
    layout = padded_layout(SIZES)
    assert_is_cosine(layout, normal(layout.capacity.tokens, 768 if ON_GPU else 64, dtype=dtype), 64)


@pytest.mark.parametrize("size", [(128, 128), (16, 1024), (512, 32)])
def test_cosines_of_the_largest_ipot_problems_match_reference(size):
    layout = padded_layout([size])
    assert_is_cosine(layout, normal(layout.capacity.tokens, 64))


def test_a_row_of_zeros_has_cosines_of_zero():
    layout, states = padded_layout([(2, 3)]), normal(12, 64)
    states[0] = 0
    assert torch.equal(cosines(states, layout)[0, 0], torch.zeros(3, device=DEVICE))
