"""Where the kernels' tests run: on a GPU in bf16 at real sizes, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from uniter.batch import Segments

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter cannot compute in bf16
HALVES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.float16]


def normal(*shape, dtype=HALF):
    return torch.randn(shape).to(DEVICE, dtype)


def segments_of(lengths):
    offsets = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=DEVICE)
    return Segments(offsets, np.array(lengths), max(lengths), len(lengths))


def values_and_gradients(function, inputs, direction):
    """Every call draws the same dropout seeds."""
    torch.manual_seed(1)
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    return output.detach(), *torch.autograd.grad(output, inputs, direction.to(output.dtype))


def assert_matches(function, reference, inputs, direction, roundings=2):
    """Values and gradients are within a few roundings of the reference's in float64."""
    results = values_and_gradients(function, inputs, direction)
    expected = values_and_gradients(reference, [tensor.double() for tensor in inputs], direction)
    assert [result.dtype for result in results[1:]] == [tensor.dtype for tensor in inputs]
    tolerance = roundings * max(torch.finfo(results[0].dtype).eps, 1e-6)
    for result, exact in zip(results, expected, strict=True):
        size = max(exact.abs().max().item(), 1) if exact.numel() else 1
        torch.testing.assert_close(result.double(), exact, rtol=0, atol=tolerance * size)


def assert_uncorrelated(first, second):
    """Two masks agree no more and no less than chance has it, within five standard errors."""
    correlation = torch.stack([first.flatten(), second.flatten()]).double().corrcoef()[0, 1]
    assert abs(correlation) < 5 / first.numel() ** 0.5


def assert_drops(mask, probability):
    error = (probability * (1 - probability) / mask.numel()) ** 0.5
    assert (~mask).double().mean().item() == pytest.approx(probability, abs=5 * error + 2**-17)
