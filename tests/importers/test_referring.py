import json
import pickle
from pathlib import Path

import pytest

SENTENCES = [{"sent_id": 8, "sent": "left café"}, {"sent_id": 9, "sent": ""}]
REFS = [{"ann_id": 2, "split": "testA", "sentences": SENTENCES}]


@pytest.fixture
def instances(write_json):
    def instances(ann_id=2):
        images = [{"id": n, "file_name": f"{n}.jpg", "width": 64, "height": 48} for n in (5, 6)]
        notes = [
            {"id": 3, "image_id": 5, "bbox": [9, 9, 1, 1]},
            {"id": 4, "image_id": 6, "bbox": [0, 0, 5, 5]},
            {"id": ann_id, "image_id": 5, "bbox": [1, 2, 3, 4.5]},
            {"id": 1, "image_id": 5, "bbox": [7, 7, 2, 2]},
        ]
        write_json("instances.json", {"images": images, "annotations": notes})

    return instances


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("bbox", '"[1, 2, 3, 4.5]"'),
        ("box", "1|2|3|4.5"),
        ("X,Y,Width,Height", "1,2,3,4.5"),
        ("xmin,ymin,xmax,ymax", "1,2,4,6.5"),
    ],
)
def test_ways_to_write_a_box(write, imported, headings, cells):
    write("a.csv", f"image,phrase,image_width,image_height,{headings}\n1,a dog,64,48,{cells}\n")
    table = imported("referring", "a.csv")
    assert (table["box"], table["width"], table["height"]) == ([[1, 2, 3, 4.5]], [64], [48])


@pytest.mark.parametrize(
    ("headings", "cells", "message"),
    [
        ("box", "1|2|3", "Give 4 numbers"),
        ("box", "1|2|3|4 px", "with no unit"),
        ("box", "0.1|0.1|0.5|0.5", "not fractions"),
        ("x1;y1;x2;y2", "5;5;3;9", "a box with an area"),
        ("x;y;width", "1;2;3", "--column height=HEADING"),
    ],
)
def test_bad_boxes(write, refused, headings, cells, message):
    write("a.csv", f"image;text;{headings}\n1;a dog;{cells}\n")
    assert message in refused("referring", "a.csv")


@pytest.mark.parametrize("python", [2, 3])
def test_refcoco(instances, imported, true_boxes, capsys, python):
    instances()
    # Python 2 wrote its strings as bytes, under the opcode T in place of X.
    pickled = pickle.dumps(REFS, protocol=2)
    Path("refs(unc).p").write_bytes(pickled.replace(b"X", b"T") if python == 2 else pickled)
    assert imported("refcoco", "refs(unc).p") == {
        "id": ["8"],
        "text": ["left café"],
        "images": [["5.jpg"]],
        "split": ["testA"],
        "box": [[1, 2, 3, 4.5]],
        "width": [64],
        "height": [48],
    }
    assert true_boxes("5.jpg", 64, 48) == [[9, 9, 10, 10], [1, 2, 4, 6.5], [7, 7, 9, 9]]
    assert "1 examples because their expression is empty" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cos\nmkdir\n(S'ran'\ntR.", "it names os.mkdir"),
        (pickle.dumps(REFS)[:-9], "not a pickled list"),
        (pickle.dumps(7), "not a pickled list"),
        (pickle.dumps([REFS[0] | {"ann_id": 77}]), "instances.json has no annotation 77"),
        (pickle.dumps([REFS[0] | {"split": b"val"}]), "the split is not a single text"),
        (pickle.dumps([REFS[0] | {"sentences": {1}}]), "sentences[0] is not an object"),
    ],
    ids=range(6),
)
def test_bad_pickles(instances, refused, content, message):
    instances()
    Path("refs.p").write_bytes(content)
    assert message in refused("refcoco", "refs.p")
    assert not Path("ran").exists()


def test_real_refcoco_record(real_data, instances, imported):
    refs = json.loads((real_data / "formats" / "refcoco" / "refs_first_record.json").read_bytes())
    instances(refs[0]["ann_id"])
    Path("refs(unc).p").write_bytes(pickle.dumps(refs, protocol=0))
    table = imported("refcoco", "refs(unc).p")
    assert table["id"] == ["0", "1", "2"]
    assert table["text"][1] == "lady with back to us"


@pytest.mark.parametrize("cell", ["1,2,3,4", "(1, 2, 3, 4)", "[1. 2. 3. 4.]", "1,0;2;3;4"])
def test_a_box_as_programs_print_it(write, imported, cell):
    write("a.csv", f'image,text,box\n1,a,"{cell}"\n')
    assert imported("referring", "a.csv")["box"] == [[1, 2, 3, 4]]
