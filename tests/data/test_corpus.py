import numpy as np
import pytest
from transformers import AutoTokenizer

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.examples import write_examples
from uniter.errors import UniterError


@pytest.fixture
def corpus_of(small_data, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(small_data / "tokenizer")

    def build(*captions, split="train", max_wordpieces=60):
        rows = (
            {"id": f"row{i}", "text": text, "images": [image], "split": "train"}
            for i, (image, text) in enumerate(captions)
        )
        write_examples(tmp_path, rows, overwrite=True)
        table = ExampleData(tmp_path, [small_data / "features"], tokenizer)
        return Corpus(table, table.rows(split), max_wordpieces)

    return build


def test_texts_stay_with_their_images_and_a_changed_table_is_tokenised_again(corpus_of):
    corpus = corpus_of(("7.jpg", "w1 w2"), ("3.jpg", "w0"))
    assert corpus.images.tolist() == [[3], [7]]
    assert corpus.text(np.array([1, 0])).input_ids.tolist() == [2, 6, 7, 3, 2, 5, 3]
    assert corpus_of(("7.jpg", "w9"), ("3.jpg", "w0")).text(np.array([1])).input_ids.tolist() == [
        2,
        14,
        3,
    ]


def test_special_tokens_in_a_caption_stay_text(corpus_of):
    inner = corpus_of(("1.jpg", "w0 [SEP] [MASK]")).text(np.array([0])).input_ids[1:-1]
    assert not np.isin(inner, [3, 4]).any()


def test_long_texts_are_cut_and_counted(corpus_of, caplog):
    corpus = corpus_of(("1.jpg", "w0 w1 w2"), ("2.jpg", "w3"), max_wordpieces=2)
    assert corpus.text(np.arange(2)).input_ids.tolist() == [2, 5, 6, 3, 2, 8, 3]
    assert "1 texts" in caplog.text


def test_a_caption_without_features(corpus_of):
    with pytest.raises(UniterError, match=r"1 of .* no features .*'row1'.*lost\.jpg.*--only-in"):
        corpus_of(("1.jpg", "w0"), ("lost.jpg", "w1"))


def test_a_caption_without_words(corpus_of):
    with pytest.raises(UniterError, match=r"no words.*'row0'"):
        corpus_of(("1.jpg", "\u200b"))


def test_a_split_that_is_not_there(corpus_of):
    with pytest.raises(UniterError, match=r"no split named 'test'. Use one of: train"):
        corpus_of(("1.jpg", "w0"), split="test")
