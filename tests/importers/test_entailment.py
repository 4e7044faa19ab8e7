"""NLVR2 and SNLI-VE."""

import json
from collections import Counter

import pytest


def test_identifiers_give_the_images_and_splits(write_json, imported):
    write_json(
        "a.json",
        {"identifier": "dev-850-2-0", "sentence": "Two dogs", "label": "False"},
        {"identifier": "test1-0-1-1", "sentence": "A cat", "label": True},
        {"identifier": "test2-3-0-0", "sentence": "A cow"},
    )
    table = imported("nlvr2", "a.json")
    assert table["id"][0] == "dev-850-2-0"
    assert table["images"][0] == ["dev-850-2-img0.png", "dev-850-2-img1.png"]
    assert table["split"] == ["val", "test", "test2"]
    assert table["label"] == ["False", "True", None]


def test_a_table_of_pairs(write, imported):
    write("a.csv", "after,before,Text,Label\nb,a,It grew,TRUE\nd,c,It fell,0\n")
    table = imported("pairs", "a.csv", "--column", "left=before", "--column", "right=after")
    assert table["images"] == [["a", "b"], ["c", "d"]]
    assert table["label"] == ["True", "False"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("left,right,text,label\na,b,c,maybe\n", "line 2: the label is 'maybe'. Write one of true"),
        ("left,right,text\na,,c\n", "line 2: the right is empty"),
        ("left,identifier,text\na,5,c\n", "--column left=HEADING"),
    ],
)
def test_bad_rows(write, refused, content, message):
    write("a.csv", content)
    assert message in refused("pairs", "a.csv")


@pytest.mark.parametrize("name", ["dev-first-500.json", "tiny-dev.json"])
def test_real_nlvr2(real_data, imported, name):
    folder = real_data / "formats" / "nlvr2"
    rows = [json.loads(line) for line in (folder / name).read_text().splitlines()]
    table = imported("nlvr2", folder / name)
    assert table["id"] == [row["identifier"] for row in rows]
    assert table["label"] == [row["label"] for row in rows]
    assert all((folder / "images" / image).is_file() for image in table["images"][0])


@pytest.mark.parametrize("image", ["Flickr30K_ID", "Flikr30kID"])
def test_snli_ves_official_rows(write_json, imported, capsys, image):
    row = {image: "12", "sentence1": "A premise", "sentence2": "A hypothesis"}
    write_json(
        "snli_ve_dev.jsonl",
        row | {"pairID": "a", "gold_label": "Neutral"},
        row | {"pairID": "b", "gold_label": "-"},
    )
    assert imported("snli-ve", "snli_ve_dev.jsonl") == {
        "id": ["a", "b"],
        "text": ["A hypothesis"] * 2,
        "images": [["12"]] * 2,
        "split": ["val"] * 2,
        "label": ["neutral", None],
    }
    assert "(1 unlabelled)" in capsys.readouterr().out


def test_numbered_labels_have_no_agreed_order(write, refused):
    write("a.csv", "image,hypothesis,label\n1,a,0\n")
    assert "the label is '0'. Write one of contradiction" in refused("entailment", "a.csv")


def test_real_snli_ve(real_data, imported):
    table = imported("snli-ve", real_data / "formats" / "snli-ve" / "sample_pairs.jsonl")
    first = [values[0] for values in table.values()]
    assert first[:3] == ["2248275918.jpg#2r1c", "A toddler sleeps outside.", ["2248275918"]]
    assert set(table["label"]) == {"contradiction", "entailment", "neutral"}


def test_real_e_snli_ve(real_data, imported):
    table = imported("entailment", *(real_data / "flickr8k").glob("esnlive_*.csv"))
    assert Counter(table["split"]) == {"val": 3217, "test": 4155}
    assert table["label"].count("neutral") == 769 + 1044
