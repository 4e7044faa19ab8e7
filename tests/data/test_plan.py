import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uniter.data.packing import cut, token_limit
from uniter.data.plan import BLOCK, LANES, WINDOW, ExampleOrder, Mixture, deal
from uniter.data.store.format import checksum


@pytest.fixture(scope="module")
def many_images():
    """Each example's image, in a corpus too large for one window."""
    count = 8 * LANES * WINDOW
    return np.arange(count).repeat(np.random.default_rng(0).integers(1, 4, count))


@given(st.lists(st.integers(1, 5), min_size=2, max_size=30), st.integers(0, 200))
def test_each_epoch_holds_each_example_once_however_it_is_taken(captions, split):
    images = 3 * np.arange(len(captions)).repeat(captions)
    size = len(images)
    whole = ExampleOrder(images, [0]).take(0, 3 * size + 201)
    for epoch in whole.examples[: 3 * size].reshape(3, size):
        assert sorted(epoch) == list(range(size))
    assert (images[whole.others] != images[whole.examples]).all()
    later = ExampleOrder(images, [0]).take(split, 3 * size + 201 - split)
    np.testing.assert_array_equal(later, np.array(whole)[:, split:])


def test_a_small_corpus_has_uniform_negatives_and_a_new_order_each_epoch():
    draws = ExampleOrder(np.arange(8), [0]).take(0, 8 * 2100)
    counts = np.bincount(draws.others[draws.examples == 3], minlength=8)
    np.testing.assert_allclose(counts, [300, 300, 300, 0, 300, 300, 300, 300], rtol=0.2)
    assert len(np.unique(draws.examples.reshape(-1, 8), axis=0)) > 1900


def test_lanes_keep_to_their_own_part_of_a_large_store(many_images):
    order, size = ExampleOrder(many_images, [0]), len(many_images)
    first, second = order.take(0, size), order.take(size, size)
    assert np.array_equal(np.sort(first.examples), np.arange(size))
    assert (many_images[first.others] != many_images[first.examples]).all()
    assert (first.examples != second.examples).mean() > 0.99
    lane, again = (draws.examples[draws.lanes == 5] for draws in (first, second))
    assert np.array_equal(np.sort(lane), np.sort(again))
    assert np.ptp(lane) == len(lane) - 1

    # For a while, a lane's examples and negatives come from a few blocks.
    stretch = slice(3000, 3500)
    read = [many_images[lane[stretch]], many_images[first.others[first.lanes == 5][stretch]]]
    assert len(np.unique(np.concatenate(read) // BLOCK)) <= 3 * WINDOW // BLOCK


def test_dealing_evens_out_tokens():
    rng = np.random.default_rng(0)
    lengths = rng.gamma(5, 10, 32 * 40).astype(int)
    hands = deal(lengths, 32, rng)
    assert sorted(hands.ravel()) == list(range(len(lengths)))
    assert lengths[hands].sum(1).std() < 0.05 * lengths.reshape(32, 40).sum(1).std()


def test_mixture_follows_the_weights_and_counts_turns():
    mixture = Mixture([2, 2, 1, 1], 6000, [0])
    streams, turns = np.array([mixture[step] for step in range(6000)]).T
    np.testing.assert_allclose(np.bincount(streams), [2000, 2000, 1000, 1000], rtol=0.07)
    assert turns[streams == 2].tolist() == list(range((streams == 2).sum()))


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 6)), min_size=1, max_size=40),
    st.integers(1, 5),
    st.integers(20, 100),
)
def test_cuts_cover_every_sequence_within_the_limit(sizes, ranks, tokens):
    usage = np.array([[length, length, 0, 1, targets] for length, targets in sizes])
    limit = np.minimum(token_limit(tokens, 5), [999, 999, 999, 7, 9])
    bounds = cut(usage, ranks, limit)
    assert (bounds[0], bounds[-1], (len(bounds) - 1) % ranks) == (0, len(usage), 0)
    assert all((part.sum(0) <= limit).all() for part in np.split(usage, bounds[1:-1]))


@pytest.mark.parametrize(
    ("images", "digest"), [(500, 0x984584B8BCAEB47), (60_000, 0x8D306997DEE4A159)]
)
def test_the_order_of_a_seed_never_changes(images, digest):
    """Checkpoints resume by step number, so these digests are part of their format."""
    owners = np.arange(images).repeat(1 + np.arange(images) % 3)
    starts = range(0, 3 * len(owners), len(owners) // 2)
    whole, lean = (ExampleOrder(owners, [7], others) for others in (True, False))
    draws = np.hstack([whole.take(start, len(owners) // 2) for start in starts]).astype(np.int64)
    assert checksum(draws) == digest
    np.testing.assert_array_equal(lean.take(0, draws.shape[1]).examples, draws[0])


@given(st.integers(1, 60), st.integers(1, 400), st.integers(0, 9))
def test_dealing_equals_dealing_tier_by_tier(size, longest, seed):
    lengths = np.random.default_rng(seed).integers(longest, size=4 * size)
    rng, totals = np.random.default_rng(seed), np.zeros(4, int)
    tiers = np.lexsort([rng.random(len(lengths)), -lengths]).reshape(-1, 4)
    for tier in tiers:
        tier[np.argsort(totals, kind="stable")] = tier.copy()
        totals += lengths[tier]
    expected = np.sort(rng.permutation(tiers.T), axis=1)
    np.testing.assert_array_equal(deal(lengths, 4, np.random.default_rng(seed)), expected)
