from functools import partial

import pytest
from transformers import AutoTokenizer

from uniter.auto import recipe


def test_steps_follow_the_data_until_time_runs_out():
    def steps(examples, minutes):
        choose = partial(recipe.choose_recipe, "vqa", mean_words=10, is_english=True, has_gpu=False)
        return choose(examples, minutes=minutes)["steps"]

    assert steps(16_000, 1000) == 2 * steps(8000, 1000)
    assert steps(16_000, 1000) > steps(16_000, 2) > steps(16_000, 0) == recipe.MIN_STEPS
    assert steps(16_000, recipe.minutes_left(5, spent=3)) == steps(16_000, 2)
    assert steps(16_000, recipe.minutes_left(5, spent=10)) == steps(16_000, 2)


@pytest.mark.parametrize(
    ("examples", "mean_words", "regions", "minutes", "group"),
    [
        (30_000, 12, 10, 120, 512),
        (5000, 12, 10, 120, 128),
        (30_000, 12, 10, 2, 128),
        (30_000, 12, 100, 1000, 128),
        (30_000, 200, 10, 10_000, 128),
        (50, 12, 10, 120, 50),
    ],
)
def test_retrievals_group_suits_the_data_and_fits_a_pack(
    examples, mean_words, regions, minutes, group
):
    chosen = recipe.choose_recipe(
        "retrieval", examples, mean_words, True, False, minutes, [regions]
    )
    assert chosen["examples_per_step"] == group
    assert chosen["task"]["group"] >= group
    assert chosen["tokens_per_pack"] >= group * (chosen["max_wordpieces"] + 2 + regions)


def test_the_mean_image_sets_the_steps_and_the_largest_the_pack():
    choose = partial(recipe.choose_recipe, "retrieval", 30_000, 12, True, False, 5)
    even, uneven = choose([20] * 20), choose([10] * 19 + [210])
    assert even["steps"] == uneven["steps"] > choose([210])["steps"]
    assert even["tokens_per_pack"] < uneven["tokens_per_pack"] == choose([210])["tokens_per_pack"]


def test_rare_answers_go_only_when_there_are_too_many(monkeypatch):
    rows = [{"answers": [letter]} for letter in "aaabbccd"] + [{"answers": None}]
    for limit, min_count in (4, 1), (3, 2), (2, 3):
        monkeypatch.setattr(recipe, "MAX_ANSWERS", limit)
        assert recipe.task_settings("vqa", rows)["min_answer_count"] == min_count


@pytest.mark.hub
def test_english_is_told_from_other_languages():
    tokenizer = AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    english = ["What is on the table?", "Nike Air running shoe, blue suede, size 42", "1234"]
    others = [
        "Ein brauner Hund läuft über die Wiese und spielt mit einem Ball.",
        "Un perro marrón corre por la hierba con una pelota en la boca.",
        "Une petite fille en robe rose monte les escaliers de la maison.",
        "Seekor anjing berlari di atas rumput.",
        "Собака бежит по траве.",
        "一只狗在草地上跑",
    ]
    assert [text for text in english + others if recipe.is_english([text], tokenizer)] == english
