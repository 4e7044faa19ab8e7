"""Half precision, which is the default on a GPU, says what float32 says."""

import pytest
import torch

from tests.inference.predict.test_tasks import CASES, rows_of
from uniter import PhotoSearch, Predictor
from uniter.inference.explain import explain

HALF = None if torch.cuda.is_available() else "bf16"


def both(model):
    half, full = (Predictor.from_pretrained(model, precision=name) for name in (HALF, "fp32"))
    assert (half.model.dtype.itemsize, full.model.dtype.itemsize) == (2, 4)
    return half, full


def numbers(prediction):
    return [answer.get("score", answer.get("value")) for answer in prediction[:1]]


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("fusion", "vectors")])
def test_every_task_predicts_and_explains(case, trained, problems):
    half, full = both(trained(*CASES[case]))
    _, examples = rows_of(problems, CASES[case][0])
    for actual, expected in zip(half.batch(examples), full.batch(examples), strict=True):
        if actual and expected:  # a label near its threshold may fall on either side
            assert numbers(actual) == pytest.approx(numbers(expected), rel=0.01, abs=0.02)
    assert explain(half, **examples[0]).plan.sum() == pytest.approx(1)


def test_a_search_gives_the_same_scores(trained, problems):
    half, full = (
        {
            hit["image"]: hit["score"]
            for hit in PhotoSearch(predictor, problems.folder / "features")("red cat", 240).hits
        }
        for predictor in both(trained("retrieval"))
    )
    assert half == pytest.approx(full, abs=0.05)
