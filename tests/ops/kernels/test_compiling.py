"""Every kernel compiles for each GPU that is offered it, and on an H100 as it was tuned to."""

import re

import numpy as np
import pytest
import torch

from tests.ops.kernels.compiler import compiling
from tests.ops.kernels.support import DEVICE, normal, segments_of
from uniter.batch import Layout, to_device
from uniter.model.config import UniterConfig
from uniter.model.encoder import Encoder
from uniter.objectives import wra
from uniter.ops.kernels import gelu, norm
from uniter.ops.kernels.adamw import adamw_step
from uniter.ops.kernels.attention import ShortAttention
from uniter.ops.kernels.ipot import ipot

BF16, FP16 = torch.bfloat16, torch.float16
SHARED_KILOBYTES = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for one program


def forward_backward(function, dtype, *shapes):
    with compiling() as binaries:
        output = function(*(normal(*shape, dtype=dtype).requires_grad_() for shape in shapes))
        output.backward(torch.empty_like(output))
    return binaries


def assert_lean(binary, programs, spilled_bytes=0):
    assert binary.spilled_bytes <= spilled_bytes
    assert binary.programs_per_multiprocessor >= programs
    assert re.search(r"ld\.global\S*\.v4\.b32", binary.ptx), "no 128-bit loads"
    assert not re.search(r"(ld|st)\.global\S*\.b16", binary.ptx), "halves move one at a time"


@pytest.mark.parametrize(("dtype", "heads", "probability"), [(BF16, 12, 0.1), (FP16, 16, 0)])
def test_attention(dtype, heads, probability):
    attention = ShortAttention(segments_of([50, 14]))
    binaries = forward_backward(lambda x: attention(x, probability), dtype, (64, 3, heads, 64))
    forward, backward, one_tile = binaries
    assert_lean(forward, programs=3)
    assert_lean(backward, programs=2, spilled_bytes=64)
    assert_lean(one_tile, programs=3)
    assert all("wgmma" in binary.ptx for binary in binaries)


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 128), (FP16, 384), (BF16, 768), (BF16, 1024)])
def test_norm(dtype, width):
    shapes = (64, width), (width,), (64, width), (width,), (width,)
    forward, backward = forward_backward(
        lambda *x: norm.dropout_add_norm(*x, 1e-12, 0.1), dtype, *shapes
    )
    assert_lean(forward, programs=16)
    assert_lean(backward, programs=norm.BACKWARD_PROGRAMS)


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 3072), (FP16, 4096)])
def test_gelu(dtype, width):
    forward, backward = forward_backward(gelu.bias_gelu, dtype, (64, width), (width,))
    assert_lean(forward, programs=16)
    assert_lean(backward, programs=gelu.BACKWARD_PROGRAMS)


@pytest.mark.parametrize(("height", "width", "programs"), [(62, 100, 2), (127, 101, 1)])
def test_ipot(height, width, programs):
    cost = normal(2, height, width).float()
    with compiling() as binaries:
        ipot(cost, cost[:, :, 0] > 0, cost[:, 0] > 0)
    assert_lean(*binaries, programs)


def take_an_adamw_step():
    names = "step", "learning_rate", "grad_scale", "overflow"
    scalars = {name: torch.zeros((), device=DEVICE) for name in names}
    buffers = *torch.zeros(4, 1024, device=DEVICE), normal(1024, dtype=BF16)
    adamw_step(*buffers, **scalars, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.01)


def test_adamw():
    with compiling() as binaries:
        take_an_adamw_step()
    assert_lean(*binaries, programs=8)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KILOBYTES)
def test_a_step_of_uniter_base_compiles_for_every_gpu(capability):
    layout = to_device(Layout.of(np.array([62]), np.array([100])), DEVICE)
    encoder = Encoder(UniterConfig(num_hidden_layers=1)).to(DEVICE, BF16)
    encoder.use_kernels()
    with compiling(capability) as binaries:
        states = encoder(normal(162, 768, dtype=BF16), layout)
        wra.distances(states, layout, kernels=True).sum().backward()
        take_an_adamw_step()
    assert len({binary.cubin for binary in binaries}) == 11
    for binary in binaries:
        assert f".target sm_{capability}" in binary.ptx
        assert binary.shared_bytes <= 1024 * SHARED_KILOBYTES[capability], binary.name
