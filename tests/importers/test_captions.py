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


def test_a_code_page(write, imported, tmp_path):
    (tmp_path / "a.csv").write_text("image,caption\n1,A café\n", "cp1252")
    assert imported("captions", "a.csv", "--encoding", "cp1252")["text"] == ["A café"]


@pytest.mark.parametrize(
    "captions",
    [
        ["A dog", "A hound"],
        '["A dog", "A hound"]',
        "['A dog', 'A hound']",
        '{"text": ["A dog", "A hound"]}',
        [{"raw": "A dog", "tokens": ["a", "dog"]}, {"raw": "A hound"}],
        [
            {"from": "human", "value": "<image>\nDescribe it."},
            {"from": "gpt", "value": "A dog"},
            {"role": "user", "content": [{"type": "text", "text": "Again."}]},
            {"role": "assistant", "content": [{"type": "text", "text": "A hound"}]},
        ],
    ],
)
def test_each_caption_in_a_list_is_an_example(write_json, imported, capsys, captions):
    rows = [{"id": "a", "image": 1, "caption": captions}, {"id": "b", "image": 2, "caption": []}]
    write_json("a.jsonl", *rows)
    table = imported("captions", "a.jsonl")
    assert (table["id"], table["text"]) == (["a#0", "a#1"], ["A dog", "A hound"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Left out 1 examples because their list holds no caption",
        "Read 3 examples in 2 rows: 2 written, 1 left out",
    ]


def test_brackets_and_bars_in_a_caption_are_text(write_json, imported):
    captions = ["[1] A dog", "[[File:dog]]", "[2024]", "Dogs | Shop", '{"type": "media"}', '["A" x']
    write_json("a.jsonl", *({"image": 1, "caption": caption} for caption in captions))
    assert imported("captions", "a.jsonl")["text"] == captions


def test_splits_as_people_write_them(write, imported):
    names = ["Training", "TRAIN", "Validation", "dev", "Test set", "testA"]
    write("a.csv", "image,caption,split\n" + "".join(f"1,a,{name}\n" for name in names))
    assert imported("captions", "a.csv")["split"] == ["train"] * 2 + ["val"] * 2 + ["test", "testA"]
    write("Validation/a.csv", "image,caption\n1,a\n")
    write("testing_photos.csv", "image,caption\n1,a\n")
    table = imported("captions", "Validation/a.csv", "testing_photos.csv")
    assert table["split"] == ["val", "test"]


def test_cocos_image_ids_are_not_taken_for_names(write, refused):
    write(
        "a.json",
        '{"images": [{"id": 1, "file_name": "x.png"}], "annotations": '
        '[{"image_id": 1, "caption": "a"}]}',
    )
    assert "uniter import coco" in refused("captions", "a.json")
