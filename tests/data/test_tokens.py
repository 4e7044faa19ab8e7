"""Text to ids, against the tokenizer itself."""

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import BertTokenizer

from uniter.bench.generated import SPECIAL_TOKENS
from uniter.data.tokens import TextEncoder

WORDS = [*SPECIAL_TOKENS, "a", "##a", "b", "##b", "B", "e", "é", "猫", ".", "[", "]"]
PARTS = ["[MASK]", "[MASK]", "[mask]", "[MASK", "[person_1]", "\u0301", *"aBé猫.] \n"]


@pytest.fixture(scope="module", params=[False, True], ids=["cased", "uncased"])
def encoder(request):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = BertTokenizer(vocab=vocabulary, do_lower_case=request.param)
    tokenizer.add_tokens(["[person_1]"])
    return TextEncoder(tokenizer)


@settings(max_examples=200)
@given(texts=st.lists(st.lists(st.sampled_from(PARTS)).map("".join), min_size=1))
@example(texts=["[MASK] a", "a [MASK]", "[MASK]", "a[MASK]a"])
@example(texts=["[MASK][MASK]", "a [MASK] [MASK][MASK] B"])
@example(texts=["a B", "猫."])
@example(texts=["", "[MASK]", "", "", "a", " "])
@example(texts=[""])
def test_kept_masks_are_where_the_tokenizer_puts_them(encoder, texts):
    expected = encoder.tokenizer(texts, add_special_tokens=False).input_ids
    for kind in pa.string(), pa.large_string():
        assert encoder.encode(pa.array(texts, kind), keep_masks=True).to_pylist() == expected
    for text, ids in zip(texts, expected, strict=True):
        spans = [text[start:stop] for _, start, stop in encoder.spans(text, keep_masks=True)]
        assert [span == "[MASK]" for span in spans] == [i == encoder.mask for i in ids]


def test_other_special_tokens_stay_text_beside_a_kept_mask(encoder):
    [ids] = encoder.encode(pa.array(["[CLS][MASK] [SEP]"]), keep_masks=True).to_pylist()
    tokens = encoder.tokenizer.convert_ids_to_tokens(ids)
    assert tokens == ["[", "[UNK]", "]", "[MASK]", "[", "[UNK]", "]"]
