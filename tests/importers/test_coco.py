import json
import re

import pytest

COCO = json.dumps(
    {
        "annotations": [{"id": 9, "image_id": 2, "caption": "A dog.\n"}],
        "images": [{"id": 1, "file_name": "1.jpg"}, {"id": 2, "file_name": "2.jpg"}],
    }
)


@pytest.mark.parametrize(
    ("name", "split"),
    [("captions_train2014", "train"), ("captions_val2017", "val"), ("festival", "train")],
)
def test_split_comes_from_the_file_name(write, imported, name, split):
    write(f"{name}.json", "\ufeff" + COCO)
    assert imported("coco", f"{name}.json") == {
        "id": ["9"],
        "text": ["A dog."],
        "images": [["2.jpg"]],
        "split": [split],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COCO[:-5], "not whole, valid JSON"),
        ("[]", "lists no 'images'"),
        (COCO.replace("caption", "bbox"), "annotations[0] has no 'caption'"),
        (COCO.replace("A dog.", ""), "annotations[0]: the caption is empty"),
        (COCO.replace('"id": 2', '"id": 3'), "annotations[0]: no image has the id 2"),
        (COCO.replace('"id": 1', '"id": 2'), "images[1]: another image has the id 2"),
    ],
)
def test_bad_files(write, refused, content, message):
    write("a.json", content)
    assert message in refused("coco", "a.json")


def test_vizwiz_flags_and_flawed_annotations_are_counted(write_json, imported, capsys):
    sound = {"image_id": 1, "caption": "A dog.", "is_rejected": False, "is_precanned": False}
    changes = [{"is_rejected": True}, {"is_precanned": True}, {"caption": ""}, {"image_id": 7}]
    changes += [{"image_id": 2}, {}]
    images = [{"id": id_, "file_name": f"{n}.jpg"} for n, id_ in enumerate([1, 2, 2])]
    annotations = [sound | {"id": n} | change for n, change in enumerate(changes)]
    write_json("a.json", {"images": images, "annotations": annotations})
    assert imported("coco", "a.json")["id"] == ["5"]
    out, err = capsys.readouterr()
    for count, reason in [(1, "rejected"), (1, "precanned"), (3, "flawed")]:
        assert re.search(f"Left out {count} .*{reason}", out)
    assert "annotations[2]: the caption is empty" in err


def test_real_coco(real_data, imported):
    folder = real_data / "formats" / "coco"
    source = folder / "annotations" / "captions_val2017.json"
    table, notes = imported("coco", source), json.loads(source.read_bytes())["annotations"]
    assert table["text"] == [note["caption"].strip() for note in notes]
    assert table["images"] == [[f"{note['image_id']:012d}.jpg"] for note in notes]
