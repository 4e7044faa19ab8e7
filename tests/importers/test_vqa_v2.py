import pytest

QUESTION = {"question_id": 1, "image_id": 20000, "question": "Why?"}


@pytest.mark.parametrize(
    ("name", "subtype", "image"),
    [
        ("a.json", "val2015", "abstract_v002_val2015_000000020000.png"),
        ("a.json", "train2017", "abstract_v002_train2015_000000020000.png"),
        ("abstract_v002_test2015.json", None, "abstract_v002_test2015_000000020000.png"),
    ],
)
def test_abstract_scenes_have_their_own_names(write_json, imported, name, subtype, image):
    header = {"data_type": "abstract_v002", "data_subtype": subtype} if subtype else {}
    write_json(name, header | {"questions": [QUESTION]})
    assert imported("vqa-v2", name)["images"] == [[image]]


def test_flawed_records_do_not_block_the_rest(write_json, imported, capsys):
    questions = [QUESTION, QUESTION | {"question_id": 2}, {"question_id": 3, "question": ""}]
    answered = {"question_id": 1, "answers": [{"answer": "so"}]}
    write_json("MultipleChoice_val_questions.json", {"questions": questions})
    write_json("val_annotations.json", {"annotations": [answered, answered, {"question_id": 2}]})
    assert imported("vqa-v2", "MultipleChoice_val_questions.json")["answers"] == [["so"], None]
    summary = capsys.readouterr().out
    assert "they are flawed: 1" in summary and "2 written, 1 left out" in summary
