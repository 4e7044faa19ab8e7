import pyarrow as pa

from uniter.data.examples import open_examples
from uniter.importers import Format, Selection, Summary, import_examples


def test_a_users_format_with_targets_and_image_pairs(write, tmp_path):
    def read(path, _):
        for label, line in enumerate(path.read_text().splitlines()):
            yield {"text": "Two dogs", "images": line.split(), "label": label}

    write("pairs", "a b\nc d\ne f\n")
    write("list", "d\n")
    pairs = Format(read, targets={"label": pa.int8()})
    summary = import_examples(pairs, "pairs", "out", Selection(exclude=[tmp_path / "list"]))
    assert summary == Summary({"train": 2}, excluded=1, without_features=0)
    assert open_examples(tmp_path / "out").read(["images", "label"]).to_pydict() == {
        "images": [["a", "b"], ["e", "f"]],
        "label": [0, 2],
    }


def test_unknown_format(refused):
    assert "Choose from captions, coco, flickr" in refused("csv", "a.csv")


def test_columns_of_a_format_that_has_none(refused):
    assert "no columns to map" in refused("coco", "a.json", "--column", "image=url")
