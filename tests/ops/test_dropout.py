import pytest
import torch

from uniter.ops.dropout import dropout


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_masks_have_the_right_rate_and_are_independent(probability):
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(999, 501), probability) for _ in range(2))
    assert (first == 0).float().mean().item() == pytest.approx(probability, abs=0.003)
    assert first.mean().item() == pytest.approx(1, abs=0.005)
    neighbours = [first.flatten().roll(shift) for shift in (0, 1, 2, 3, 4, 501)]
    correlations = torch.stack([*neighbours, second.flatten()]).corrcoef()
    assert correlations[0, 1:].abs().max() < 0.006


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_uses_the_same_mask_and_the_seed_decides_it(compiled):
    function = torch.compile(dropout, backend="aot_eager", fullgraph=True) if compiled else dropout
    values = torch.ones(33, 7, requires_grad=True)
    torch.manual_seed(3)
    dropped = function(values, 0.3)
    torch.testing.assert_close(torch.autograd.grad(dropped.sum(), values)[0], dropped)
    assert not function(values, 0.3).equal(dropped)
    torch.manual_seed(3)
    assert function(values, 0.3).equal(dropped)


def test_bf16_keeps_its_mean():
    torch.manual_seed(0)
    values = (torch.rand(1_000_000) + 1).bfloat16()
    dropped = dropout(values, 0.1)
    assert dropped.dtype == torch.bfloat16
    assert dropped.double().mean().item() == pytest.approx(1.5, rel=0.001)
