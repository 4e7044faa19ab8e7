import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uniter.metrics import vqa_accuracy
from uniter.metrics.answers import answer_key, label_key

SAME = [
    ("1", "1.0", "\N{FULLWIDTH DIGIT ONE}"),
    ("-5", "\N{MINUS SIGN}5", "-5.0"),
    ("ice cream", "ice\xa0cream", " Ice  Cream", "ice\tcream\u200b"),
    ("café", "cafe\u0301", "CAFÉ"),
    ("no", "No", "NO"),
    ("don't", "don\u2019t"),
]
SAME_ANSWER = [("two", "Two.", "2", "2.00"), ("2.5", "2.50"), ("dog", "A dog.", "the dog"), "bB"]
SAME_ANSWER += [("AA", "Aa", "aa"), ("5 kg", "5 KG")]
APART = "B+|B-|B|-5|5|+5|C++|C#|C|1.5|15|1/5|1 5|5%|$5|007|7|10|10²|102|1|1,000|1.000|1000|0|none"
APART += (
    "|A+|A|+|-|.|?|A minor|minor|A or B|or B|vitamin A|vitamin|cafe|café|we're|were|.5|.net|net"
    "|5 mW|5 MW|mPa|MPa|Maße|Masse"
)


@pytest.mark.parametrize("key", [label_key, answer_key])
def test_spellings_of_one_meaning_share_a_key_and_others_do_not(key):
    for spellings in SAME:
        assert len(set(map(key, spellings))) == 1, spellings
    assert len(set(map(key, APART.split("|")))) == len(APART.split("|"))


def test_the_habits_of_typing_an_answer_do_not_apply_to_labels():
    for spellings in SAME_ANSWER:
        assert len(set(map(answer_key, spellings))) == 1
        assert len(set(map(label_key, spellings))) == len(spellings)


@given(st.text())
def test_the_unicode_form_and_outer_spaces_never_matter(text):
    for key in label_key, answer_key:
        assert key(f"\xa0{unicodedata.normalize('NFD', text)}\n") == key(text)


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
