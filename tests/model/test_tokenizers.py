"""A text's way through training, prediction and explanation, with tokenizers unlike BERT's."""

from functools import cache

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoTokenizer,
    RobertaTokenizer,
    XLMRobertaTokenizer,
)

from tests.runs import finetune, pretrain
from uniter import Predictor
from uniter.data.store import FeatureStore
from uniter.data.tokens import TextEncoder
from uniter.inference.explain import explain

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
REAL = ["FacebookAI/roberta-base", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]


def tiny_tokenizer(kind):
    if kind == "roberta":
        pieces = [*SPECIALS, *sorted(ByteLevel.alphabet()), "Ġc"]
        return RobertaTokenizer({piece: i for i, piece in enumerate(pieces)}, [("Ġ", "c")])
    pieces = [*SPECIALS, "▁c", *"▁abcdefghijklmnopqrstuvwxyz<>/',猫"]
    return XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])


@cache
def encoder_of(name):
    return TextEncoder(
        AutoTokenizer.from_pretrained(name) if name in REAL else tiny_tokenizer(name)
    )


every_tokenizer = pytest.mark.parametrize(
    "name", ["roberta", "xlm-roberta", *(pytest.param(n, marks=pytest.mark.hub) for n in REAL)]
)


def encode(encoder, text, keep_masks=False):
    return encoder.encode(pa.array([text]), keep_masks)[0].as_py()


@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_ids_are_those_of_transformers(name):
    encoder = encoder_of(name)
    for text in ("A <mask> runs,  <mask>.", "<mask><mask>s on Kätzchen's\n🐕 一只狗"):
        expected = encoder.tokenizer(text, add_special_tokens=False).input_ids
        assert encode(encoder, text, keep_masks=True) == expected
        assert encode(encoder, f" {text}\n".replace("<mask>", "[MASK]"), True) == expected
    assert list(map(encoder.word, encode(encoder, "a dog"))) == ["a", "dog"]


@every_tokenizer
def test_a_typed_special_token_is_only_text(name):
    encoder, text = encoder_of(name), "a </s> b<s><mask> <pad>"
    ids = encode(encoder, text)
    assert not set(ids) & set(encoder.tokenizer.all_special_ids)
    assert encoder.tokenizer.decode(ids) == text


@every_tokenizer
@given(st.lists(st.sampled_from([*"ac' \n\xa0猫🐕", "[MASK]", "<mask>", "</s>"])), st.booleans())
def test_each_token_has_its_span(name, parts, keep_masks):
    encoder, text = encoder_of(name), "".join(parts)
    ids, spans = encode(encoder, text, keep_masks), encoder.spans(text, keep_masks)
    for token, (_, start, stop) in zip(ids, spans, strict=True):
        assert (token == encoder.mask) == (text[start:stop] in ("[MASK]", "<mask>"))


@pytest.mark.parametrize(("kind", "task"), [("roberta", "vcr"), ("xlm-roberta", "nlvr2")])
def test_from_a_text_encoder_to_an_explanation(kind, task, problems, tmp_path):
    tokenizer, start = tiny_tokenizer(kind), tmp_path / "start"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "type_vocab_size": 1, "vocab_size": len(tokenizer)}
    AutoModelForMaskedLM.from_config(AutoConfig.for_model(kind, **sizes)).save_pretrained(start)
    tokenizer.save_pretrained(start)
    config, brief = problems.config(task), ["steps=2", "examples_per_step=4", "compile=false"]
    problems.config("retrieval")
    (tmp_path / "pretrain.yaml").write_text(
        f"model: {{checkpoint: {start}}}\n"
        f"data: {{captions: {{examples: {problems.folder}/retrieval, validation_split: null,\n"
        f"  features: {problems.folder}/features, mix: {{mlm: 1}}}}}}"
    )
    assert pretrain(tmp_path / "pretrain.yaml", tmp_path / "pre", *brief) == 0

    pretrained, image = tmp_path / "pre" / "model", FeatureStore(problems.folder / "features")[0]
    predictor = Predictor.from_pretrained(pretrained)
    assert predictor(image, "a [MASK] cat") == predictor(image, "a <mask> cat")
    found = explain(predictor, image, " a  cat's <mask>, 猫猫 </s>")
    words = ["a", "cat's", "<mask>", ",", "猫", "猫", "<", "/", "s", ">"]
    assert [word.text for word in found.words] == words

    brief += [f"model={{checkpoint: {pretrained}}}", "data.validation_split=null"]
    brief += ["model.from_scratch=false", "model.tokenizer=null"]
    assert finetune(config, tmp_path / "fine", *brief) == 0
    predictor = Predictor.from_pretrained(tmp_path / "fine" / "model")
    if task == "vcr":
        found = explain(predictor, image, "is [person_2] red", answer_choices=["a cat"] * 4)
        assert [word.text for word in found.words] == ["is", "[person_2]", "red", "a", "cat"]
        assert "[person_2]" in found.tokens
    else:
        found = explain(predictor, [image, image], "left cat")
        assert found.tokens == ["<s>", *tokenizer.tokenize("left cat"), "</s>"]
