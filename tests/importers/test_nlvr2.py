import json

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


def test_plain_table(write, imported):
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
