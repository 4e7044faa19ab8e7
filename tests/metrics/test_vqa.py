import json

import pytest

from uniter.metrics import vqa_accuracy


def test_every_case_of_the_official_scorer(real_data):
    lines = (real_data / "parity" / "vqa-accuracy.jsonl").read_text().splitlines()
    cases = list(map(json.loads, lines))
    assert len(cases) == 420
    actual = [vqa_accuracy(case["prediction"], case["answers"]) for case in cases]
    assert actual == pytest.approx([case["accuracy"] for case in cases])


@pytest.mark.parametrize(("votes", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (9, 1)])
def test_votes(votes, score):
    assert vqa_accuracy("Two.", ["2"] * votes + ["3"] * (10 - votes)) == pytest.approx(score)


def test_ten_equal_answers_are_compared_exactly_but_a_single_one_is_normalised():
    assert vqa_accuracy("two", ["2"] * 10) == 0
    assert vqa_accuracy("two", ["2"]) == 1
