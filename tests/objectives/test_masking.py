from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from transformers import AutoTokenizer

from uniter.batch import starts_of
from uniter.data.corpus import Text
from uniter.data.tokens import TextEncoder
from uniter.objectives import Masking
from uniter.objectives.mlm import mask_words
from uniter.objectives.mrm import mask_regions

VOCABULARY = SimpleNamespace(cls=1, sep=2, mask=3, words=np.arange(10, 1000))


def masked(texts):
    lengths = np.full(len(texts), texts.shape[1])
    text = Text(
        None, texts.ravel(), 0 * texts.ravel(), lengths, starts_of(lengths) + 1, lengths - 2
    )
    return mask_words(text, VOCABULARY, Masking(), np.random.default_rng(0))


def test_words_are_masked_at_berts_rates():
    texts = np.tile([1, *[5] * 100, 2], (2000, 1))
    flat = masked(texts)
    corrupted, chosen = (array.reshape(texts.shape) for array in flat)
    assert not chosen[:, [0, -1]].any()
    assert (corrupted[~chosen] == texts[~chosen]).all()
    assert chosen[:, 1:-1].mean() == pytest.approx(0.15, abs=0.003)
    fates = corrupted[chosen]
    shares = [(fates == 3).mean(), (fates >= 10).mean(), (fates == 5).mean()]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.01)


def test_a_text_that_chance_spares_has_its_first_word_masked():
    corrupted, chosen = masked(np.tile([1, 5, 6, 2], (5000, 1)))
    assert chosen.reshape(-1, 4).any(1).all()
    assert (corrupted[1::4] == 3).mean() == pytest.approx(0.85**2 + 0.15 * 0.8, abs=0.02)


def test_every_image_has_a_masked_region_and_no_place_is_favoured():
    counts = np.tile([4, 1], 5000)
    chosen = mask_regions(counts, 0.15, np.random.default_rng(0))
    assert np.logical_or.reduceat(chosen, starts_of(counts)).all()
    rate = 0.15 + 0.85**4 / 4
    assert chosen.reshape(-1, 5).mean(0) == pytest.approx([rate] * 4 + [1], abs=0.02)


@pytest.mark.hub
def test_the_vocabulary_is_the_originals():
    vocabulary = TextEncoder(AutoTokenizer.from_pretrained("google-bert/bert-base-cased"))
    assert (vocabulary.cls, vocabulary.sep, vocabulary.mask) == (101, 102, 103)
    assert np.array_equal(vocabulary.words, np.arange(106, 28996))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base"])
def test_whole_words_are_masked_together_at_the_given_rate(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoder, sentence = TextEncoder(tokenizer), "Unicycling snowboarders, photobombing a dachshund."
    ids = np.array([encoder.cls, *encoder.encode(pa.array([sentence]))[0].as_py(), encoder.sep])
    lengths = np.full(4000, len(ids))
    text = Text(None, np.tile(ids, 4000), None, lengths, starts_of(lengths) + 1, lengths - 2)
    masking = Masking(words=0.5, whole_words=True)
    chosen = mask_words(text, encoder, masking, np.random.default_rng(0))[1].reshape(4000, -1)
    words = np.array(tokenizer(sentence).word_ids()[1:-1])
    assert len(words) > words.max() + 5
    together = (chosen[:, 1:-2] == chosen[:, 2:-1]).all(0)
    assert together.tolist() == (np.diff(words) == 0).tolist()
    assert chosen[:, 1:-1].mean() == pytest.approx(0.5, abs=0.015)
