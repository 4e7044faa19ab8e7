import json

import pytest

ROW = {
    "annot_id": "val-1",
    "img_fn": "film/1.jpg",
    "metadata_fn": "film/1.json",
    "objects": ["person", "dog", *["person"] * 80],
    "question": ["Do", [2, 0], "see", [1], "?"],
    "answer_choices": [[[80], "does"], [[81], "does"], ["No"], ["Yes"]],
    "rationale_choices": [["a"], ["b"], ["c"], ["d"]],
    "answer_label": 0,
    "rationale_label": 3,
}


def test_official_rows(write_json, imported, true_boxes, capsys):
    write_json("val.jsonl", ROW, ROW | {"annot_id": "val-2"})
    write_json("vcr1images/film/1.json", {"boxes": [[5, 6, 7, 8, 0.9], [1, 2, 3, 4.5, 0.8]]})
    assert {name: values[0] for name, values in imported("vcr", "val.jsonl").items()} == {
        "id": "val-1",
        "text": "Do [person_2] [person_0] see dog ?",
        "images": ["film/1.jpg"] * 2,
        "split": "val",
        "answer_choices": ["[person_80] does", "person does", "No", "Yes"],
        "rationale_choices": ["a", "b", "c", "d"],
        "answer_label": 0,
        "rationale_label": 3,
    }
    assert true_boxes("film/1.jpg", 10, 10) == [[5, 6, 7, 8], [1, 2, 3, 4.5]]
    assert "--boxes" in capsys.readouterr().out


def test_without_labels_or_metadata(write_json, imported, capsys, tmp_path):
    write_json("test.jsonl", {name: value for name, value in ROW.items() if "label" not in name})
    table = imported("vcr", "test.jsonl")
    assert table["answer_label"] == table["rationale_label"] == [None]
    assert "Questions without true boxes" in capsys.readouterr().out
    assert not (tmp_path / "out" / "boxes.jsonl").exists()


def test_plain_table(write, imported):
    header = "image,question,answers,rationales,answer_label,rationale_label\n"
    write("a.csv", header + "1,[person_0] or|not?,[person_0]|b|c|[person_1],e|f|g|h,3.0,0\n")
    table = imported("choices", "a.csv")
    assert table["text"] == ["[person_0] or|not?"]
    assert table["answer_choices"] == [["[person_0]", "b", "c", "[person_1]"]]
    assert table["answer_label"] == [3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer_label": 4}, "the answer_label is 4. Give a whole number from 0 to 3"),
        ({"rationale_label": None}, "Give both, or neither"),
        ({"rationale_choices": "a|b|c"}, "there are 3 rationale_choices"),
        ({"question": ["Is", [82]]}, "the tag 82 is none of the 82 objects"),
        ({"question": []}, "the question is empty"),
    ],
)
def test_bad_rows(write_json, refused, change, message):
    write_json("a.jsonl", ROW | change)
    assert message in refused("vcr", "a.jsonl")


def test_real_vcr(real_data, imported, true_boxes):
    folder = real_data / "formats" / "vcr"
    table = imported("vcr", folder / "val.jsonl")
    assert table["text"] == ["Does [person_0] live in this house ?"]
    assert (table["answer_label"], table["rationale_label"]) == ([2], [3])
    [[image, _]] = table["images"]
    metadata = json.loads((folder / image).with_suffix(".json").read_bytes())
    boxes = true_boxes(image, metadata["width"], metadata["height"])
    assert boxes == [pytest.approx(box[:4], abs=1e-3) for box in metadata["boxes"]]
