import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uniter.batch import Capacity, Layout, map_tensors
from uniter.ops.attention import (
    FlashAttention,
    GroupedAttention,
    ReferenceAttention,
    prepare_attention,
)

HEADS = 3


def segments_of(lengths, padding=0, device="cpu"):
    text, regions = np.array(lengths), np.zeros(len(lengths), int)
    capacity = Capacity.holding(text, regions)
    capacity = capacity._replace(tokens=capacity.tokens + padding, sequences=len(lengths) + 2)
    return map_tensors(lambda t: t.to(device), Layout.of(text, regions, capacity).segments)


def values_and_gradient(attention, qkv, probability=0.0):
    qkv = qkv.clone().requires_grad_()
    context = attention(qkv, probability)
    direction = torch.randn(context.shape, generator=torch.Generator().manual_seed(0))
    return context, torch.autograd.grad(context, qkv, direction.to(context))[0]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(0, 50))
def test_grouped_matches_reference(lengths, padding):
    torch.manual_seed(0)
    segments = segments_of(lengths, padding)
    qkv = torch.randn(sum(lengths) + padding, 3, HEADS, 8, dtype=torch.float64)
    torch.testing.assert_close(
        values_and_gradient(GroupedAttention(segments, HEADS), qkv),
        values_and_gradient(ReferenceAttention(segments), qkv),
    )


def test_grouped_work_follows_the_sequences_not_the_pack():
    attention = GroupedAttention(segments_of([30] * 100), HEADS)
    assert [tuple(mask.shape) for mask in attention.masks] == [(100, 1, 1, 32)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_drops_attention_weights(device):
    torch.manual_seed(0)
    # Equal scores and one-hot values, so that the output is the attention matrix itself.
    qkv = torch.zeros(50 * 32, 3, HEADS, 32, dtype=torch.bfloat16, device=device)
    qkv[:, 2] = torch.eye(32).repeat(50, 1)[:, None]
    attention = prepare_attention(segments_of([32] * 50, device=device), HEADS, 32, qkv.dtype)
    weights, gradient = values_and_gradient(attention, qkv, 0.25)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.005)
    assert weights.max().item() == pytest.approx(1 / 32 / 0.75, rel=0.01)

    direction = torch.randn(weights.shape, generator=torch.Generator().manual_seed(0)).to(weights)
    square = (50, 32, HEADS, 32)
    expected = torch.einsum("sqhk,sqhd->skhd", weights.view(square), direction.view(square))
    torch.testing.assert_close(gradient[:, 2], expected.flatten(0, 1), atol=0.01, rtol=0.02)


def test_the_flash_call_fits_the_operator_forward_and_backward():
    """Shapes only, which is all that can be checked without a GPU."""
    qkv = torch.empty(40, 3, HEADS, 64, dtype=torch.bfloat16, device="meta")
    attention = FlashAttention(segments_of([10, 25], padding=5, device="meta"))
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    context, gradient = values_and_gradient(compiled, qkv, 0.1)
    assert (context.shape, gradient.shape) == ((40, HEADS, 64), qkv.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])  # flash, and grouped
def test_gpu_attention_matches_reference(dtype):
    torch.manual_seed(0)
    lengths = [1, 162, 17, 64, 65, 3]
    segments = segments_of(lengths, padding=200, device="cuda")
    qkv = torch.randn(sum(lengths) + 200, 3, HEADS, 64, device="cuda").to(dtype)
    fast = values_and_gradient(prepare_attention(segments, HEADS, 64, dtype), qkv)
    plain = values_and_gradient(ReferenceAttention(segments), qkv.float())
    for actual, expected in zip(fast, plain, strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()
