"""What large data takes another way for, against the plain way."""

import os

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertTokenizer

from uniter.bench.generated import SPECIAL_TOKENS
from uniter.data import cache, example_data, example_table, order
from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.examples import write_examples
from uniter.data.plan import deal
from uniter.data.store import shards
from uniter.data.store.format import checksum
from uniter.data.tokens import encode_by_word, encode_whole

ARRAYS = ("rows", "images", "region_counts", "piece_counts", "text_lengths", "cut_counts")


def test_a_corpus_from_the_cache_equals_one_in_memory(small_data, tmp_path, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(small_data / "tokenizer")

    def open_all():
        data = ExampleData(small_data / "examples", [small_data / "features"], tokenizer)
        cases = [("train", 60), ("train", 9), ("val", 9)]
        corpora = [Corpus(data, data.rows(split), most) for split, most in cases]
        return [[c.text(np.arange(len(c))), *(getattr(c, n) for n in ARRAYS)] for c in corpora]

    expected = open_all()
    for module in (example_data, example_table, shards):
        monkeypatch.setattr(module, "LARGE", 0)
    np.testing.assert_equal(open_all(), expected)
    for module, slow in (example_data, "match_keys"), (shards, "join_indexes"):
        monkeypatch.delattr(module, slow)
    monkeypatch.delattr(example_table, "open_examples")
    np.testing.assert_equal(open_all(), expected)


def test_unused_entries_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path))
    old, used = (cache.cached_file("k", n, "f", lambda path: path.touch()) for n in range(2))
    for file in (old, used):
        os.utime(file.parent, (0, 0))
    for facts in (1, 2):
        cache.cached_file("k", facts, "f", lambda path: path.touch())
    assert (old.exists(), used.exists()) == (False, True)


def test_columns_are_read_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("uniter.data.examples.ROWS_PER_BATCH", 4)
    rows = [{"id": str(i), "text": "", "images": [], "split": "ab"[i // 9]} for i in range(18)]
    write_examples(tmp_path, rows)
    table = example_table.ExampleTable(tmp_path)
    assert table.rows("b").tolist() == list(range(9, 18))
    for chosen in ([], [17, 4, 4, 7, 12], list(range(18))):
        assert table.column("id", np.array(chosen, int)).to_pylist() == list(map(str, chosen))


@pytest.mark.parametrize(
    ("images", "digest"), [(500, 0x984584B8BCAEB47), (60_000, 0x8D306997DEE4A159)]
)
def test_the_order_of_a_seed_never_changes(images, digest):
    """Checkpoints resume by step number, so these digests are part of their format."""
    owners = np.arange(images).repeat(1 + np.arange(images) % 3)
    starts = range(0, 3 * len(owners), len(owners) // 2)
    whole, lean = (order.ExampleOrder(owners, [7], others) for others in (True, False))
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


PARTS = [
    "a",
    "B",
    "é",
    "\u0301",
    " ",
    "  ",
    "\n",
    "\u200b",
    "\xa0",
    "猫",
    ".",
    "[SEP]",
    "[person_1]",
]


@given(st.lists(st.lists(st.sampled_from(PARTS)).map("".join), min_size=1), st.booleans())
def test_encoding_by_word_equals_encoding_whole_texts(texts, lower):
    words = [*SPECIAL_TOKENS, "a", "##a", "b", "##b", "B", "e", "é", "猫", ".", "["]
    tokenizer = BertTokenizer(vocab={w: i for i, w in enumerate(words)}, do_lower_case=lower)
    tokenizer.add_tokens(["[person_1]"])
    backend, texts = tokenizer.backend_tokenizer, pa.array(texts, pa.large_string())
    assert encode_by_word(backend, texts).to_pylist() == encode_whole(backend, texts).to_pylist()
