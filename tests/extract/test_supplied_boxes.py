import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from uniter.cli.main import main
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.extract import SuppliedBoxes, extract
from uniter.extract.supplied_boxes import normalise_boxes

HEADER = "image,x1,y1,x2,y2\n"


def boxes_of(folder):
    store = FeatureStore(folder)
    return {key: store[row].boxes.tolist() for row, key in enumerate(store.keys.to_pylist())}


def test_stray_boxes_do_not_stop_the_command(photos, tmp_path, resnet_weights, capsys):
    (photos / "2.png").rename(photos / "é.png")
    rows = "1.png,82,10,90,30\n1.png,0,0,40,20\né.png,0,0,40,20\n4.png,0,99,40,120\n"
    (tmp_path / "a.csv").write_text(HEADER + rows, encoding="cp1252")
    options = f"--detector grid --weights {resnet_weights} --image-size 32 --encoding cp1252"
    command = f"extract {photos} --out {tmp_path}/out --boxes {tmp_path}/a.csv {options}".split()
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert "2 extracted" in out and "Boxes: 4 read; 1 outside their image" in out
    assert "1 of the 2 boxes of 1.png" in err and "another size of 4.png" in err
    stored = boxes_of(tmp_path / "out")
    assert stored["1.png"][0] == pytest.approx([79 / 80, 0.25, 1, 0.75])
    assert stored["1.png"][1:] == stored["é.png"] == [[0, 0, 0.5, 0.5]]
    assert main(command) == 0


def test_boxes_of_larger_photos_are_refused_before_any_is_stored(photos, tmp_path, grid):
    rows = [f"{n}.png,0,0,40,20\n" for n in range(7)] + [f"{n}.png,90,0,99,9\n" for n in (4, 5, 6)]
    (tmp_path / "a.csv").write_text(HEADER + "".join(rows))
    with pytest.raises(UniterError, match=r"another size of 4\.png"):
        extract(photos, tmp_path / "out", grid, SuppliedBoxes(tmp_path / "a.csv"))
    assert not (tmp_path / "out").exists()


def test_flaws_in_a_coco_file_cost_only_their_records(photos, tmp_path, grid, caplog):
    images = [
        {"id": 1, "file_name": "1.png", "width": 80, "height": 40},
        {"id": 2, "file_name": "2.png", "width": 40, "height": 80},
    ]
    boxes = [(1, [0, 0, -5, 5]), (9, [0, 0, 5, 5]), (1, [0, 0, 40, 20]), (2, [0, 0, 5, 5])]
    annotations = [{"image_id": image, "bbox": box} for image, box in boxes]
    (tmp_path / "a.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    supplied = SuppliedBoxes(tmp_path / "a.json")
    assert extract(photos, tmp_path / "out", grid, supplied).unreadable == ["2.png"]
    assert boxes_of(tmp_path / "out") == {"1.png": [[0, 0, 0.5, 0.5]]}
    assert supplied.summary() == "Boxes: 4 read; 2 left out as flawed."
    assert "annotations[1]: no image has the id 9" in caplog.text


def test_a_callers_stray_box_is_clipped_too(caplog):
    boxes = normalise_boxes([[0, 0, 5, 5], [11, 0, 12, 5]], 10, 10)
    assert boxes.tolist() == [[0, 0, 0.5, 0.5], [0.9, 0, 1, 0.5]] and "clipped" in caplog.text


def test_any_table_gives_the_same_boxes(tmp_path):
    row = {"image": "1.png", "x1": 2.5, "y1": 0, "x2": 5, "y2": 10}
    (tmp_path / "a.json").write_text(json.dumps([row]))
    (tmp_path / "a.txt").write_text("Boxes\n\nImage;X1;Y1;X2;Y2\n1.png;2,5;0;5;10\n", "utf-16")
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        (supplied := SuppliedBoxes(path)).match(["1.png"])
        assert supplied.normalised("1.png", 10, 10).tolist() == [[0.25, 0, 0.5, 1]]
