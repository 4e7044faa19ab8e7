import numpy as np
import ot
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from uniter.ops.ipot import BETA, ITERATIONS, ipot, reference_ipot


def cosine_costs(count, m, n, width):
    generator = torch.Generator().manual_seed(0)
    x, y = (F.normalize(torch.randn(count, k, width, generator=generator), dim=2) for k in (m, n))
    return 1 - x @ y.mT


def unpadded_ipot(costs):
    return ipot(costs, *(torch.ones(len(costs), k, dtype=torch.bool) for k in costs.shape[1:]))


@pytest.mark.parametrize("width", [16, 768])
def test_cost_is_within_a_percent_of_exact_transport(width):
    costs = cosine_costs(50, 20, 36, width)
    exact = [ot.emd2([], [], cost.double().numpy()) for cost in costs]
    np.testing.assert_allclose((costs * unpadded_ipot(costs)).sum((1, 2)), exact, rtol=0.01)


def test_plan_is_sinkhorns_at_the_matching_temperature():
    costs = cosine_costs(1, 20, 36, 768).double()
    expected = ot.sinkhorn(ot.unif(20), ot.unif(36), costs[0].numpy(), reg=BETA / ITERATIONS)
    assert np.abs(unpadded_ipot(costs)[0].numpy() - expected).max() < 1e-3


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12)), min_size=1, max_size=5))
def test_padded_batch_matches_reference(sizes):
    costs = cosine_costs(len(sizes), 9, 12, 3)
    rows, columns = torch.tensor(sizes).T[:, :, None]
    expected = torch.zeros_like(costs)
    for i, (m, n) in enumerate(sizes):
        if m and n:
            expected[i, :m, :n] = reference_ipot(costs[i, :m, :n])
    torch.testing.assert_close(
        ipot(costs, torch.arange(9) < rows, torch.arange(12) < columns), expected
    )
