"""Every kernel compiles for an H100, within the resources that its tiles were chosen for."""

import re

import pytest
import torch

from tests.ops.kernels.sm90 import compiling
from tests.ops.kernels.support import DEVICE, normal, segments_of
from uniter.ops.kernels import gelu, norm
from uniter.ops.kernels.adamw import adamw_step
from uniter.ops.kernels.attention import ShortAttention
from uniter.ops.kernels.ipot import ipot
from uniter.ops.kernels.tiles import MULTIPROCESSORS

BF16, FP16 = torch.bfloat16, torch.float16


def both_ways(function, dtype, *shapes):
    with compiling() as binaries:
        output = function(*(normal(*shape, dtype=dtype).requires_grad_() for shape in shapes))
        output.backward(torch.empty_like(output))
    assert [binary.name for binary in binaries] == ["_forward", "_backward"]
    return binaries


def assert_lean(binary, programs, spilled_bytes=0):
    assert binary.spilled_bytes <= spilled_bytes
    assert binary.programs_per_multiprocessor >= programs
    assert re.search(r"ld\.global\S*\.v4\.b32", binary.ptx), "no 128-bit loads"
    assert not re.search(r"(ld|st)\.global\S*\.b16", binary.ptx), "halves move one at a time"


@pytest.mark.parametrize(("dtype", "heads", "probability"), [(BF16, 12, 0.1), (FP16, 16, 0)])
def test_attention(dtype, heads, probability):
    attention = ShortAttention(segments_of([50, 14]))
    forward, backward = both_ways(lambda x: attention(x, probability), dtype, (64, 3, heads, 64))
    assert_lean(forward, programs=3)
    assert_lean(backward, programs=2, spilled_bytes=64)
    assert "wgmma" in forward.ptx and "wgmma" in backward.ptx


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 128), (FP16, 384), (BF16, 768), (BF16, 1024)])
def test_norm(dtype, width):
    shapes = (64, width), (width,), (64, width), (width,), (width,)
    forward, backward = both_ways(lambda *x: norm.dropout_add_norm(*x, 1e-12, 0.1), dtype, *shapes)
    assert_lean(forward, programs=16)
    assert_lean(backward, programs=norm.BACKWARD_PROGRAMS // MULTIPROCESSORS)


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 3072), (FP16, 4096)])
def test_gelu(dtype, width):
    forward, backward = both_ways(gelu.bias_gelu, dtype, (64, width), (width,))
    assert_lean(forward, programs=16)
    assert_lean(backward, programs=gelu.BACKWARD_PROGRAMS // MULTIPROCESSORS)


@pytest.mark.parametrize(("height", "width", "programs"), [(62, 100, 2), (127, 101, 1)])
def test_ipot(height, width, programs):
    cost = normal(2, height, width).float()
    with compiling() as binaries:
        ipot(cost, cost[:, :, 0] > 0, cost[:, 0] > 0)
    assert_lean(*binaries, programs)


def test_adamw():
    names = "step", "learning_rate", "grad_scale", "overflow"
    scalars = {name: torch.zeros((), device=DEVICE) for name in names}
    buffers = *torch.zeros(4, 1024, device=DEVICE), normal(1024, dtype=BF16)
    with compiling() as binaries:
        adamw_step(*buffers, **scalars, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.01)
    assert_lean(*binaries, programs=8)
