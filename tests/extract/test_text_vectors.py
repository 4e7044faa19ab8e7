import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from uniter.errors import UniterError
from uniter.extract.detectors.text_vectors import TextEmbedder, rebuild_embedder, text_tower_of

TEXTS = ["a longer text than the others", "Cat", "", "dog", "Cat", "a " * 100]
WORDS = ["".join(letters) for letters in itertools.product("abcdefghi", repeat=3)]


@pytest.fixture(scope="module")
def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=57, num_hidden_layers=1, max_position_embeddings=40, **sizes
    )
    return transformers.BertModel(config).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def sentence(bert, save_text_model):
    return {"name": "sentence", "weights": save_text_model(bert)}


@pytest.fixture
def encoded(tmp_path, monkeypatch):
    """The texts that reach a network, starting from an empty cache."""
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path))
    texts, encode = [], TextEmbedder._encode
    monkeypatch.setattr(
        TextEmbedder, "_encode", lambda self, batch: texts.extend(batch) or encode(self, batch)
    )
    return texts


def test_vectors_are_transformers_own(siglip_model, siglip_weights, bert, sentence, encoded, fp32):
    tokenizer = transformers.AutoTokenizer.from_pretrained(siglip_weights)
    options = {"truncation": True, "return_tensors": "pt"}
    lowered = tokenizer(list(map(str.lower, TEXTS)), padding="max_length", max_length=64, **options)
    towers = [sentence, {"name": "siglip", "weights": siglip_weights}]
    expected = [
        torch.cat([bert(**tokenizer(text, max_length=40, **options))[0].mean(1) for text in TEXTS]),
        siglip_model.get_text_features(lowered.input_ids).pooler_output,
    ]
    for (tower, vectors), cache in itertools.product(zip(towers, expected, strict=True), (0, 1)):
        encoded.clear()
        embedder = TextEmbedder(tower, fp32)
        unit = F.normalize(vectors).numpy()
        np.testing.assert_allclose(embedder.embed(TEXTS, cache), unit, atol=1e-5, strict=True)
        assert encoded == ["", "Cat", "dog", TEXTS[0], TEXTS[-1]]
        assert embedder.embed([], cache).shape == (0, unit.shape[1])


def test_only_new_or_damaged_texts_are_embedded(sentence, encoded, tmp_path):
    first = TextEmbedder(sentence).embed(WORDS[:5])
    [piece] = tmp_path.rglob("*.npy")
    embedder = TextEmbedder(sentence)
    assert np.array_equal(embedder.embed(WORDS[3::-1]), first[3::-1])
    assert "_network" not in vars(embedder)
    embedder.embed(WORDS[3:7])
    assert encoded == WORDS[:7]
    for damaged in (piece.read_bytes()[:-4] + bytes(4), b"?"):
        piece.write_bytes(damaged)
        assert np.array_equal(embedder.embed(WORDS[:5]), first)
    assert encoded == WORDS[:7] + WORDS[:5] * 2


def test_a_killed_job_keeps_its_pieces(sentence, encoded):
    embedder = TextEmbedder(sentence)

    def die_late(texts):
        if len(encoded) >= 300:
            raise KeyboardInterrupt
        return TextEmbedder._encode(embedder, texts)

    embedder._encode = die_late
    with pytest.raises(KeyboardInterrupt):
        embedder.embed(WORDS)
    encoded.clear()
    TextEmbedder(sentence).embed(WORDS)
    assert len(WORDS) - len(encoded) in (256, len(WORDS) % 256)


def test_ranks_embed_each_text_once_between_them(sentence, encoded):
    embedders, start = [TextEmbedder(sentence) for _ in range(2)], threading.Barrier(2)
    for embedder in embedders:
        embedder.embed(["to load"], cache=False)
    encoded.clear()
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda rank: (start.wait(), rank.embed(WORDS))[1], embedders)
    assert sorted(encoded) == WORDS
    assert np.array_equal(first, second)


def test_a_saved_identity_opens_no_file(sentence):
    saved = TextEmbedder(sentence).identity
    assert rebuild_embedder(saved, sentence["weights"]).identity == saved
    for identity in (saved, sentence, saved | {"weights": "somebody/model"}):
        with pytest.raises(UniterError, match="only if you name them"):
            rebuild_embedder(identity)
    with pytest.raises(UniterError, match="is no text tower"):
        rebuild_embedder(saved | {"name": "clip"})
    assert text_tower_of({"name": "dino", "weights": "facebook/dinov2-small"}) is None


def test_other_models_are_refused(sentence, bert, siglip_weights, tmp_path):
    bert.save_pretrained(tmp_path)
    for changes, problem in [
        ({"name": "siglip"}, "type 'bert', not 'siglip'"),
        ({"weights": siglip_weights}, "which is no text encoder"),
        ({"weights": tmp_path}, "as a tokenizer"),
    ]:
        with pytest.raises(UniterError, match=problem):
            TextEmbedder(sentence | changes).embed(["cat"], cache=False)
