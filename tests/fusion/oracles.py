"""Inputs, and the comparison of values and gradients, for the tests of fusions."""

import pytest
import torch

from uniter.bench.fusion import FORMULAS
from uniter.fusion import Padded, build_fusion

WIDTHS = [3, 5, 2]

every_shape = pytest.mark.parametrize(("batch", "width"), [(4, 3), (1, 3), (4, 1), (1, 1)])


def vectors(batch, widths=WIDTHS):
    return [torch.randn(batch, width, requires_grad=True) for width in widths]


def sequences(batch, widths=WIDTHS, steps=5):
    """Padded on the right, with noise."""
    mask = torch.arange(steps) < (torch.arange(batch)[:, None] + 2) % steps + 1
    return [Padded(torch.randn(batch, steps, d, requires_grad=True), mask) for d in widths]


def randomised(name, widths, output_dim, **options):
    """A fusion none of whose parameters is zero or constant."""
    fusion = build_fusion(name, widths, output_dim, **options)
    for parameter in fusion.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return fusion


def by_formula(name, fusion, inputs):
    formula = FORMULAS[name](fusion)
    return formula.compute(inputs, *formula.weights)


def assert_same(actual, expected, inputs, *modules):
    """Compares the values, and their gradients for the inputs and the modules' parameters."""
    leaves = [x.values if isinstance(x, Padded) else x for x in inputs]
    leaves += [parameter for module in modules for parameter in module.parameters()]
    direction = torch.randn_like(actual)

    def with_gradients(values):
        gradients = torch.autograd.grad(
            values, leaves, direction, retain_graph=True, materialize_grads=True
        )
        return [values, *gradients]

    assert actual.shape == expected.shape
    torch.testing.assert_close(with_gradients(actual), with_gradients(expected), rtol=0, atol=1e-10)


def fit(fusion, loss, steps, rate):
    optimizer = torch.optim.Adam(fusion.parameters(), rate, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().mean().backward()
        optimizer.step()
