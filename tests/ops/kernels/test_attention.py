import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.kernels.support import (
    DEVICE,
    HALF,
    HALVES,
    ON_GPU,
    assert_drops,
    assert_matches,
    assert_uncorrelated,
    normal,
    segments_of,
    values_and_gradients,
)
from uniter.batch import Capacity, Layout, to_device
from uniter.ops.attention import ReferenceAttention
from uniter.ops.kernels.attention import ShortAttention

pytestmark = pytest.mark.usefixtures("runnable")
HEADS = 12 if ON_GPU else 2
LENGTHS = [50, 0, 1, 64, 65, 162, 0]
if ON_GPU:
    LENGTHS += [*np.random.default_rng(0).integers(16, 100, 400).tolist(), 512 + 1024]


def assert_is_attention(segments, qkv, probability=0.0, reference=None):
    assert_matches(
        lambda qkv: ShortAttention(segments)(qkv, probability),
        reference or (lambda qkv: ReferenceAttention(segments)(qkv, 0.0)),
        [qkv],
        normal(*qkv[:, 0].shape, dtype=qkv.dtype),
    )


def masks_of(lengths, heads, probability, seed=1):
    """[heads, length, length] for each segment: one-hot values show 64 keys' weights at a time."""
    attention, parts = ShortAttention(segments_of(lengths)), []
    position = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])
    for keys in torch.arange(-(-max(lengths) // 64) * 64, device=DEVICE).split(64):
        qkv = torch.zeros(len(position), 3, heads, 64, dtype=HALF, device=DEVICE)
        qkv[:, 2] = position[:, None, None] == keys
        torch.manual_seed(seed)
        parts.append(attention(qkv, probability) > 0)
    masks = torch.cat(parts, 2).split(lengths)
    return [mask[..., : len(mask)].transpose(0, 1) for mask in masks]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_matches_reference(dtype):
    assert_is_attention(segments_of(LENGTHS), normal(sum(LENGTHS), 3, HEADS, 64, dtype=dtype))


@settings(max_examples=25 if ON_GPU else 6)
@given(st.lists(st.tuples(st.integers(2, 30), st.integers(0, 60)), max_size=3), st.integers(0, 70))
def test_any_pack_matches_reference(sizes, padding):
    torch.manual_seed(0)
    text, regions = np.array([(5, 3), *sizes]).T
    capacity = Capacity.holding(text, regions)
    capacity = capacity._replace(tokens=capacity.tokens + padding, sequences=len(text) + 1)
    segments = to_device(Layout.of(text, regions, capacity).segments, DEVICE)
    assert_is_attention(segments, normal(capacity.tokens, 3, 1, 64))


@pytest.mark.parametrize(("probability", "few"), [(0.1, [50, 0, 70]), (0.5, [3, 130])])
def test_dropout_matches_reference_under_the_same_mask(probability, few):
    lengths = LENGTHS if ON_GPU else few
    masks = masks_of(lengths, HEADS, probability)

    def reference(qkv):
        contexts = []
        for segment, mask in zip(qkv.split(lengths), masks, strict=True):
            query, key, value = segment.permute(1, 2, 0, 3)
            weights = (query @ key.mT / 8).softmax(-1) * mask / (1 - probability)
            contexts.append((weights @ value).transpose(0, 1))
        return torch.cat(contexts)

    qkv = normal(sum(lengths), 3, HEADS, 64)
    assert_is_attention(segments_of(lengths), qkv, probability, reference)


def test_masks_differ_between_segments_heads_tiles_and_seeds():
    first, second, long = masks_of([64, 64, 128], 2, 0.3)
    assert_drops(long, 0.3)
    assert_uncorrelated(first, second)
    assert_uncorrelated(first, second.flip(0))
    assert_uncorrelated(long[0], long[1])
    assert_uncorrelated(long[:, :64], long[:, 64:])
    assert_uncorrelated(long[..., :64], long[..., 64:])
    assert_uncorrelated(first, masks_of([64], 2, 0.3, seed=2)[0])


def test_dropping_everything_gives_zeros():
    attention, qkv = ShortAttention(segments_of([9])), normal(9, 3, 1, 64)
    results = values_and_gradients(lambda qkv: attention(qkv, 1.0), [qkv], normal(9, 1, 64))
    assert not any(result.any() for result in results)


def test_scores_far_from_zero_do_not_overflow():
    qkv = normal(70, 3, 1, 64)
    qkv[:, 0, :, 0], qkv[:, 1, :, 0] = 64, -32  # takes 256 from every score
    attention, direction = ShortAttention(segments_of([70])), normal(70, 1, 64)
    context, gradient = values_and_gradients(lambda qkv: attention(qkv, 0.0), [qkv], direction)
    expected = ReferenceAttention(segments_of([70]))(qkv.double(), 0.0)
    torch.testing.assert_close(context.double(), expected, rtol=0, atol=4 * torch.finfo(HALF).eps)
    assert gradient.isfinite().all()


def test_query_gradient_is_summed_in_float32():
    # Under uniform weights, the first and last tile of keys add large terms that cancel exactly.
    qkv = torch.zeros(192, 3, 1, 64, dtype=HALF, device=DEVICE)
    signs = torch.tensor([1, -1], device=DEVICE).repeat(96)
    sizes = torch.tensor([2**14, 1, -(2**14)], device=DEVICE).repeat_interleave(64)
    qkv[:, 1, 0, 0], qkv[:, 2, 0, 0] = signs * sizes, signs
    attention, direction = ShortAttention(segments_of([192])), torch.ones_like(qkv[:, 0])
    _, gradient = values_and_gradients(lambda qkv: attention(qkv, 0.0), [qkv], direction)
    assert gradient[:, 0, 0, 0].tolist() == pytest.approx([1 / 24] * 192, rel=0.05)


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's
def test_a_nan_stays_in_its_segment():
    attention, qkv = ShortAttention(segments_of([5, 7, 6])), normal(18, 3, 1, 64)
    qkv[5:12] = torch.nan
    for result in values_and_gradients(lambda qkv: attention(qkv, 0.0), [qkv], qkv[:, 0]):
        assert result[:5].isfinite().all() and result[12:].isfinite().all()


def test_other_head_sizes_are_refused():
    with pytest.raises(ValueError, match="heads, 64"):
        ShortAttention(segments_of([4]))(normal(4, 3, 2, 32), 0.0)
