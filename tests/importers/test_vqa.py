"""Tables of questions, and the official VQA files."""

import gzip
import json
from collections import Counter

import pytest

QUESTIONS = "v2_OpenEnded_mscoco_val2014_questions.json"
ANNOTATIONS = "v2_mscoco_val2014_annotations.json"


def questions(*ids, **header):
    return {
        "questions": [{"question_id": n, "image_id": 7, "question": "Why?"} for n in ids]
    } | header


def annotations(*ids):
    def note(n):
        return {"question_id": n, "answer_type": "number", "answers": [{"answer": f"{n}"}] * 2}

    return {"annotations": list(map(note, ids))}


def test_plain_table(write, imported, capsys):
    write("a.csv", 'Image;Question;Answer\n1;Who?;a cat | cat\n2;When?;"[""a|b"", 2]"\n3;Why?;\n')
    table = imported("vqa", "a.csv")
    assert table["answers"] == [["a cat", "cat"], ["a|b", "2"], None]
    assert "(1 unlabelled)" in capsys.readouterr().out


def test_a_misnamed_answer_column_is_reported(write, imported, capsys):
    write("a.csv", "image,question,reply\n1,Who?,me\n")
    imported("vqa", "a.csv")
    assert "No train example has a label. Name its column" in capsys.readouterr().err
    assert imported("vqa", "a.csv", "--column", "answers=reply")["answers"] == [["me"]]


def test_a_python_list_is_not_taken_for_one_answer(write, imported, refused):
    write("a.tsv", "image\tquestion\tanswers\n1\tWho?\t['a', \"b's\"]\n")
    assert imported("vqa", "a.tsv")["answers"] == [["a", "b's"]]
    write("a.tsv", "image\tquestion\tanswers\n1\tWho?\t['a' 'b']\n")
    assert imported("vqa", "a.tsv", "--overwrite")["answers"] == [["a", "b"]]
    write("a.tsv", "image\tquestion\tanswers\n1\tWhat?\t['it''s']\n")
    assert "line 2: the answers ['it''s'] is not a JSON list" in refused("vqa", "a.tsv")


@pytest.mark.parametrize("named", [[], [ANNOTATIONS]])
def test_annotations_beside_the_questions(write_json, imported, named):
    write_json(QUESTIONS, questions(1, 2))
    write_json(ANNOTATIONS, annotations(2, 1))
    assert imported("vqa-v2", *named, QUESTIONS) == {
        "id": ["1", "2"],
        "text": ["Why?"] * 2,
        "images": [["COCO_val2014_000000000007.jpg"]] * 2,
        "split": ["val"] * 2,
        "answers": [["1", "1"], ["2", "2"]],
        "answer_type": ["number"] * 2,
    }


def test_several_sources(write_json, imported, capsys):
    write_json("a.json", questions(1, data_subtype="train2014"))
    write_json("b.json", questions(2, data_subtype="test-dev2015"))
    write_json("c.json", annotations(1, 9))
    table = imported("vqa-v2", "a.json", "b.json", "c.json")
    assert table["split"] == ["train", "test-dev"]
    assert table["images"][1] == ["COCO_test2015_000000000007.jpg"]
    assert table["answers"] == [["1", "1"], None]
    assert "answers to 1 questions fit no question that was given" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([annotations(1)], "Give its questions file"),
        (
            [questions(1), annotations(1), {"annotations": [{"question_id": 1, "answers": []}]}],
            "annotations[0]: question 1 has answers already",
        ),
        ([questions(1), questions(1)], "import each source to its own folder"),
        ([{"images": []}], "lists no questions or annotations"),
        ([{"questions": [{"question_id": 1}]}], "questions[0] has no 'question'"),
    ],
)
def test_bad_official_files(write_json, refused, files, message):
    names = [f"{number}.json" for number in range(len(files))]
    for name, content in zip(names, files, strict=True):
        write_json(name, content)
    assert message in refused("vqa-v2", *names)


def test_real_vqa_v2(real_data, imported):
    folder = real_data / "formats" / "vqa-v2"
    table = imported("vqa-v2", folder / "questions.json", folder / "more_questions.json.gz")
    assert Counter(table["split"]) == {"train": 3, "val": 8977}
    assert (folder / "images" / table["images"][0][0]).is_file()
    assert table["answers"][0][0] == "net"
    notes = json.loads(gzip.decompress((folder / "more_annotations.json.gz").read_bytes()))
    assert dict(zip(table["id"][3:], table["answers"][3:], strict=True)) == {
        str(note["question_id"]): [vote["answer"].strip() for vote in note["answers"]]
        for note in notes["annotations"]
    }


def test_real_daquar(real_data, imported):
    folder = real_data / "daquar"
    lists = [f"--split-file={s}={folder}/{s}_images_list.txt" for s in ("train", "test")]
    table = imported("vqa", folder / "data.csv", *lists)
    assert Counter(table["split"]) == {"train": 6795, "test": 5673}
    assert table["answers"][0] == ["garbage_bin"]


@pytest.mark.parametrize(
    "answers", [{"direct_answers": ["box"] * 10}, {"answers": [{"answer": "box", "sure": 1}] * 10}]
)
def test_json_arrays_as_a_okvqa_and_vizwiz_have_them(write_json, imported, answers):
    write_json("a.json", [{"image_id": 1, "question": "What is it?"} | answers])
    assert imported("vqa", "a.json")["answers"] == [["box"] * 10]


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
