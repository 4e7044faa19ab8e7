import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from transformers import BertTokenizer

from uniter import Predictor
from uniter.bench.generated import SPECIAL_TOKENS
from uniter.errors import UniterError
from uniter.inference.explain import explain
from uniter.model.padding import PaddedInputs
from uniter.objectives import wra

VCR = {
    "answer_choices": ["red", "green cat", "Blue", "white dog hen"],
    "rationale_choices": ["because red", "because", "maybe cow", "because pig maybe"],
}
CASES = {
    "vqa": ("vqa",),
    "retrieval": ("retrieval",),
    "snli-ve": ("snli-ve",),
    "classification": ("classification",),
    "multilabel": ("multilabel",),
    "regression": ("regression",),
    "referring": ("referring",),
    "vcr": ("vcr",),
    "nlvr2-pair": ("nlvr2",),
    "nlvr2-triplet": ("nlvr2", "task.variant=triplet"),
}


def least_cost(cost):
    """By another solver than POT's."""
    rows, columns = cost.shape
    sums = np.vstack([np.eye(rows).repeat(columns, 1), np.tile(np.eye(columns), rows)])
    masses = np.r_[np.full(rows, 1 / rows), np.full(columns, 1 / columns)]
    return linprog(cost.ravel(), A_eq=sums, b_eq=masses).fun


@torch.no_grad()
def cosine_costs(predictor, example):
    """For each sequence, through the encoder's public call."""
    inputs = predictor.inputs(predictor.open([example]))
    out = predictor.model.uniter(**inputs)
    masks = inputs["attention_mask"].bool(), inputs["region_mask"].bool()
    return [
        cdist(words[is_word], regions[is_region], "cosine")
        for words, regions, is_word, is_region in zip(
            out.text_states, out.region_states, *masks, strict=True
        )
    ]


@pytest.mark.parametrize("case", CASES)
def test_every_task_gets_its_answers_and_an_optimal_plan(case, saved, store):
    two_stores = [f"data.features=[{store.folder}, {store.folder}]"] * (case == "vcr")
    predictor = Predictor.from_pretrained(saved(*CASES[case], *two_stores))
    images = [store[0], store[1]][: 2 if case.startswith(("nlvr2", "vcr")) else 1]
    example = {"image": images, "text": "What  colour"} | (VCR if case == "vcr" else {})
    result = explain(predictor, **example)
    assert result.answers == predictor(**example)

    costs, text = cosine_costs(predictor, example), "What  colour"
    if case == "vcr":
        best = result.answers[0]
        costs = [costs[4 + 4 * best["choice"] + VCR["rationale_choices"].index(best["rationale"])]]
        text += f" {best['answer']} {best['rationale']}"
    assert result.text == text and [word.text for word in result.words] == text.split()
    assert [result.tokens[row] for w in result.words for row in w.tokens] == text.lower().split()
    np.testing.assert_allclose(result.cost, np.hstack(costs), atol=1e-5)
    assert result.distance == pytest.approx(np.mean(list(map(least_cost, costs))), abs=1e-5)
    assert result.plan.dtype == np.float64 and result.plan.min() >= 0
    np.testing.assert_allclose(result.plan.sum(1), 1 / len(result.tokens))
    np.testing.assert_allclose(result.shares.sum(1), 1)

    np.testing.assert_array_equal(result.boxes, np.vstack([image.boxes for image in images]))
    owners = [n * (case != "vcr") for n, image in enumerate(images) for _ in image.boxes]
    assert result.owners.tolist() == owners and len(result.photos) == max(owners) + 1


def test_without_rationales_vcr_shows_its_best_answer(saved, store):
    predictor = Predictor.from_pretrained(saved("vcr"))
    choices = VCR["answer_choices"]
    result = explain(predictor, store[0], "what [person_2]", answer_choices=choices)
    words = ["what", "[person_2]", *result.answers[0]["answer"].split()]
    assert [word.text for word in result.words] == words


def test_the_distance_is_the_one_that_training_approximates(untrained, store):
    predictor = untrained()
    model, inputs = predictor.model, predictor.processor(store[2], "red cat dog")
    batch = PaddedInputs.pack(model.config, **inputs).batch
    trained = wra.distances(model.uniter.encode(batch), batch.layout).item()
    assert explain(predictor, store[2], "red cat dog").distance == pytest.approx(trained, rel=0.02)


@pytest.mark.parametrize("task", ["classification", "nlvr2", "referring"])
def test_gates_are_those_that_the_prediction_used(task, saved, store):
    overrides = ["fusion={name: gmu, vectors: [noise]}", *["task.variant=pair"] * (task == "nlvr2")]
    predictor = Predictor.from_pretrained(saved(task, *overrides))
    images = [store[0], store[1]] if task == "nlvr2" else store[0]
    example = {"image": images, "text": "red cat", "vectors": {"noise": [1, 20, 3]}}
    fusion, calls = predictor.model.fusion, []
    fusion.method.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0]))
    predictor(**example)
    with torch.inference_mode():
        gates = fusion.method.readings(calls[0])["gate"].mean(0).tolist()
    expected = dict(zip(fusion.names, gates, strict=True))
    assert explain(predictor, **example).readings == {"gate": pytest.approx(expected)}


def test_a_model_that_encodes_apart_is_explained_apart(saved, store):
    predictor = Predictor.from_pretrained(saved("vqa", "fusion={name: concat, states: separate}"))
    with torch.no_grad():
        words = predictor.model.uniter(**predictor.processor(text="red cat")).text_states[0]
        regions = predictor.model.uniter(**predictor.processor(store[0])).region_states[0]
    result = explain(predictor, store[0], "red cat")
    np.testing.assert_allclose(result.cost, cdist(words, regions, "cosine"), atol=1e-5)
    assert not result.is_joint


@pytest.fixture(scope="module")
def speller(untrained):
    pieces = ["a", "b", "e", "s", "##a", "##b", "##e", "'", "-", ".", "[", "]", "猫"]
    vocabulary = {piece: number for number, piece in enumerate(SPECIAL_TOKENS + pieces)}
    return untrained(tokenizer=BertTokenizer(vocab=vocabulary))


def test_wordpieces_merge_into_the_words_that_were_typed(speller, store):
    result = explain(speller, store[0], "Abé's a-b [MASK] zebra 猫猫 [SEP].")
    counts = [("Abé's", 5), ("a-b", 3), ("[MASK]", 1), ("zebra", 1), ("猫", 1), ("猫", 1)]
    counts += [("[", 1), ("SEP", 1), ("]", 1), (".", 1)]
    assert [(word.text, len(word.tokens)) for word in result.words] == counts
    np.testing.assert_allclose(result.shares[0], result.plan[1:6].mean(0) * len(result.tokens))
    cosines = np.average(1 - result.cost[1:6], weights=result.plan[1:6])
    assert result.similarities[0] == pytest.approx(cosines)


@given(st.lists(st.sampled_from([*"abÉs'-. \n\x00猫\u0301", "[MASK]", "[CLS]"]), max_size=50))
def test_words_share_out_the_tokens_of_any_text(speller, store, parts):
    text = "".join(parts) + " a"
    result = explain(speller, store[0], text)
    assert [row for w in result.words for row in w.tokens] == list(range(1, len(result.tokens) - 1))
    edges = [edge for word in result.words for edge in (word.start, word.end)]
    assert edges == sorted(edges)
    for word in result.words:
        assert word.text == text[word.start : word.end]
        assert ("[MASK]" in word.text) == any(result.tokens[r] == "[MASK]" for r in word.tokens)


def test_words_that_were_cut_off_are_not_aligned(untrained, store):
    result = explain(untrained(), store[0], "cat " * 40)
    assert len(result.words) == 30 and result.text == "cat " * 40


def test_a_model_without_an_encoder_is_refused(saved):
    predictor = Predictor.from_pretrained(
        saved("classification", "data.features=[]", "fusion.name=gmu")
    )
    with pytest.raises(UniterError, match="uniter analyse"):
        explain(predictor, None, "cat")


def test_a_model_that_diverged_is_refused(untrained, store):
    predictor = untrained()
    predictor.model.uniter.embeddings.position_embeddings.weight.data.fill_(torch.nan)
    with pytest.raises(UniterError, match="not finite"):
        explain(predictor, store[0], "cat")
