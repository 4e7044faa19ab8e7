import pytest


def test_ids_and_splits_come_from_the_table(write, imported):
    write("a.csv", "ID;File Name;Caption;Split\n007;1.jpg;A dog;Dev\n8;2.jpg;A cat;test\n")
    assert imported("captions", "a.csv") == {
        "id": ["007", "8"],
        "text": ["A dog", "A cat"],
        "images": [["1.jpg"], ["2.jpg"]],
        "split": ["val", "test"],
    }


def test_rows_are_numbered_across_sources(write, imported):
    write("a.tsv", "filepath\ttitle\n1.jpg\tA dog\n")
    write("b.jsonl", '{"image_id": 2, "text": "A cat"}\n')
    table = imported("captions", "a.tsv", "b.jsonl")
    assert table["id"] == ["0", "1"]
    assert table["images"] == [["1.jpg"], ["2"]]
    assert table["split"] == ["train", "train"]


def test_repeated_ids_and_their_remedy(write, imported, refused):
    write("a.csv", "id,image,alt\n5,1.jpg,A dog\n5,1.jpg,A hound\n")
    command = ["captions", "a.csv", "--column", "caption=alt"]
    assert "--column id=" in refused(*command)
    assert imported(*command, "--column", "id=")["text"] == ["A dog", "A hound"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,caption\n1,a\n2, \n", "line 3: the caption is empty"),
        ("image,caption\n,a\n", "line 2: the image is empty"),
        ("image,caption,split\n1,a,\n", "line 2: the split is empty"),
        ("image,caption\n", "holds no examples"),
        ('{"image": 1, "caption": {"a": 1}}', "line 1: the caption is not a single text"),
        ('{"image": 1, "caption": "\\ud83d"}', "line 1: the caption has half a character"),
        (
            '{"image": 1, "caption": "a", "split": "test"}\n{"image": 2, "caption": "b"}',
            "line 2: only some rows have 'split'",
        ),
    ],
)
def test_bad_rows(write, refused, content, message):
    write("a.txt", content)
    assert message in refused("captions", "a.txt")
