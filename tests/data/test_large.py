"""The shortcuts that large data takes give the same results as the plain way."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertTokenizer

from uniter.bench.generated import SPECIAL_TOKENS
from uniter.data import example_data, examples
from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.store import shards
from uniter.data.tokens import TextEncoder

ARRAYS = ("rows", "images", "region_counts", "piece_counts", "text_lengths", "cut_counts")


def test_a_corpus_from_the_cache_equals_one_in_memory(small_data, tmp_path, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(small_data / "tokenizer")

    def open_all():
        data = ExampleData(small_data / "examples", [small_data / "features"], tokenizer)
        cases = [("train", 60), ("train", 9), ("val", 9)]
        corpora = [Corpus(data, data.rows(split), limit) for split, limit in cases]
        return [[c.text(np.arange(len(c))), *(getattr(c, n) for n in ARRAYS)] for c in corpora]

    expected = open_all()
    for module in (example_data, examples, shards):
        monkeypatch.setattr(module, "LARGE", 0)
    np.testing.assert_equal(open_all(), expected)
    for module, slow in (example_data, "match_keys"), (shards, "read_parquet"):
        monkeypatch.delattr(module, slow)
    monkeypatch.delattr(examples, "open_examples")
    np.testing.assert_equal(open_all(), expected)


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
    encoder, texts = TextEncoder(tokenizer), pa.array(texts, pa.large_string())
    assert encoder.encode(texts).to_pylist() == encoder.encode_whole(texts).to_pylist()
