import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image

from uniter.cli.main import main
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.extract import (
    BoxRule,
    SuppliedBoxes,
    build_detector,
    changed_photos,
    decode_image,
    extract,
)

KEYS = [f"{number}.png" for number in range(7)]


def read(folder):
    store = FeatureStore(folder)
    assert len(store) == len(set(store.keys.to_pylist()))
    return {key: store[row] for row, key in enumerate(store.keys.to_pylist())}


def test_each_key_gets_the_features_of_its_image_alone(photos, tmp_path, grid):
    assert extract(photos, tmp_path / "out", grid, batch_size=3).extracted == 7
    stored = read(tmp_path / "out")
    assert sorted(stored) == KEYS
    for key, regions in stored.items():
        image = decode_image(photos / key)
        (alone,) = grid([grid.resize(image)], BoxRule())
        np.testing.assert_allclose(regions.features, alone.features, rtol=2e-3, atol=1e-4)
        assert (regions.width, regions.height) == image.size


def test_the_manifest_rebuilds_the_detector(photos, tmp_path, grid, resnet_weights):
    extract(photos, tmp_path / "out", grid)
    identity = FeatureStore(tmp_path / "out").manifest.detector
    assert str(resnet_weights.parent) not in json.dumps(identity)
    assert build_detector(**identity | {"weights": resnet_weights}).identity == identity


def test_a_second_run_extracts_only_new_images(photos, tmp_path, grid):
    extract(photos, tmp_path / "out", grid)
    shutil.copy(photos / "0.png", photos / "new.png")
    (photos / "1.png").touch()
    summary = extract(photos, tmp_path / "out", grid)
    assert (summary.extracted, summary.already_stored, summary.unreadable) == (1, 7, [])
    with pytest.raises(UniterError, match="same options"):
        extract(photos, tmp_path / "out", grid, BoxRule(5, 5))


def test_untouched_photos_are_not_read_again(photos, tmp_path, grid, monkeypatch):
    extract(photos, tmp_path / "out", grid)
    (photos / "1.png").touch()
    read_bytes, opened = Path.read_bytes, []
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(path) or read_bytes(path))
    assert extract(photos, tmp_path / "out", grid).already_stored == 7
    assert [path.name for path in opened if path.parent == photos] == ["1.png"]


@pytest.mark.parametrize("source", ["same folder", "other folder", "zip", "tar"])
def test_another_photo_under_a_stored_name_is_refused(photos, tmp_path, grid, source):
    extract(photos, out := tmp_path / "out", grid)
    if source != "same folder":
        photos = shutil.copytree(photos, tmp_path / "tuesday")
    shutil.copy2(photos / "2.png", photos / "1.png")
    shutil.copy(photos / "2.png", photos / "new.png")
    if source in ("zip", "tar"):
        photos = shutil.make_archive(photos, source, photos)
    with pytest.raises(
        UniterError, match=r"^1.png in \S+ is not the photo that \S+ holds.*name. If"
    ):
        extract(photos, out, grid)
    assert sorted(read(out)) == KEYS


@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_edited_photo_is_replaced_on_request(photos, tmp_path, grid, monkeypatch, has_checksums):
    monkeypatch.setattr(changed_photos, "DETECTED_AT_A_TIME", 2)
    extract(photos, out := tmp_path / "out", grid)
    if not has_checksums:
        next(out.glob("*.photos.parquet")).unlink()
    before = read(out)
    Image.new("RGB", (before["1.png"].width, before["1.png"].height)).save(photos / "1.png")
    summary = extract(photos, out, grid, replace=True)
    assert (summary.extracted, summary.already_stored) == (1, 6)
    after = read(out)
    same = [key for key in KEYS if np.array_equal(after[key].features, before[key].features)]
    assert same == [key for key in KEYS if key != "1.png"]
    shards = list(map(str, out.glob("*.tar")))
    assert len(list(webdataset.WebDataset(shards, shardshuffle=False))) == 7
    assert extract(photos, out, grid).already_stored == 7


def test_an_older_store_checks_every_touched_photo_once(photos, tmp_path, grid, monkeypatch):
    monkeypatch.setattr(changed_photos, "DETECTED_AT_A_TIME", 2)
    extract(photos, out := tmp_path / "out", grid)
    next(out.glob("*.photos.parquet")).unlink()
    os.utime(next(out.glob("*.tar")), (0, 0))
    Image.new("RGB", (40, 50)).save(photos / "1.png")
    for key in KEYS[2:]:
        (photos / key).touch()
    with pytest.raises(UniterError, match=r"^1.png in"):
        extract(photos, out, grid)
    (photos / "1.png").unlink()
    monkeypatch.setattr(grid, "detect", None)
    assert extract(photos, out, grid).already_stored == 6


def test_an_interrupted_run_keeps_its_work(photos, tmp_path, grid, monkeypatch):
    detect, calls = grid.detect, iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return detect(*arguments)

    monkeypatch.setattr(grid, "detect", interrupted)
    with pytest.raises(KeyboardInterrupt):
        extract(photos, tmp_path / "out", grid, batch_size=1)
    assert list(read(tmp_path / "out")) == KEYS[:3]


def test_a_cut_off_shard_leaves_the_store_as_it_was(photos, tmp_path, grid):
    extract(photos / "0.png", tmp_path / "out", grid)
    shard = tmp_path / shutil.make_archive(photos, "tar", photos)
    shard.write_bytes(shard.read_bytes()[:4096])
    with pytest.raises(UniterError, match="cut off"):
        extract(shard, tmp_path / "out", grid)
    assert list(read(tmp_path / "out")) == ["0.png"]


def test_parts_share_the_images_between_them(photos, tmp_path, grid):
    counts = [extract(photos, tmp_path / "out", grid, part=i, num_parts=3) for i in (2, 0, 1)]
    assert [summary.extracted for summary in counts] == [3, 2, 2]
    assert sorted(read(tmp_path / "out")) == KEYS


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"boxes": BoxRule(36, 36)}, "only 10 boxes"),
        ({"part": 2, "num_parts": 2}, "no part 2 of 2"),
        ({"batch_size": 0}, "batch size"),
        ({"detector": "yolo"}, "Choose from detr, grid"),
    ],
)
def test_bad_options_leave_no_store(photos, tmp_path, grid, options, problem):
    with pytest.raises(UniterError, match=problem):
        extract(photos, tmp_path / "out", **{"detector": grid} | options)
    assert not (tmp_path / "out").exists()


COCO = {
    "images": [{"id": 7, "file_name": "1.png", "width": 80, "height": 40}],
    "annotations": [
        {"image_id": 7, "bbox": box} for box in ([40, 10, 50, 10], [0, 0, 20, 40], [40, 10, 50, 10])
    ],
}
CSV = "image,x1,y1,x2,y2\n1,40,10,90,20\n1,0,0,20,40\nabsent,0,0,5,5\n1,40,10,90,20\n"
JSONL = "".join(
    json.dumps({"file_name": "photos/1.png", "xmin": a, "ymin": b, "xmax": c, "ymax": d}) + "\n"
    for a, b, c, d in ([40, 10, 90, 20], [0, 0, 20, 40], [40, 10, 90, 20])
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(COCO)),
        ("a.csv", CSV),
        ("a.tsv", CSV.replace(",", "\t")),
        ("a.jsonl", JSONL),
    ],
    ids=["coco", "csv", "tsv", "jsonl"],
)
def test_supplied_boxes_keep_order_and_duplicates(photos, tmp_path, grid, caplog, name, content):
    (tmp_path / name).write_text(content)
    summary = extract(photos, tmp_path / "out", grid, SuppliedBoxes(tmp_path / name))
    assert (summary.extracted, summary.without_boxes) == (1, 6)
    assert ("'absent'" in caplog.text) == ("absent" in content)
    regions = read(tmp_path / "out")["1.png"]
    assert regions.boxes.tolist() == [[0.5, 0.25, 1, 0.5], [0, 0, 0.25, 1], [0.5, 0.25, 1, 0.5]]
    assert np.array_equal(regions.features[0], regions.features[2])
    assert not np.array_equal(regions.features[0], regions.features[1])


def test_a_box_without_area_covers_a_pixel(photos, tmp_path, grid):
    (tmp_path / "a.csv").write_text("image,x1,y1,x2,y2\n1,80,20,80,20\n")
    extract(photos, tmp_path / "out", grid, SuppliedBoxes(tmp_path / "a.csv"))
    regions = read(tmp_path / "out")["1.png"]
    np.testing.assert_allclose(regions.boxes * [80, 40, 80, 40], [[79, 20, 80, 21]], atol=1e-4)
    assert regions.features.any()


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", CSV + "1,30,0,20,40\n", "line 6: give numbers with x1 <= x2"),
        ("a.csv", CSV + "1,0,0,nan,40\n", "line 6: the x2 is 'nan'"),
        ("a.csv", CSV + "1.png,0,0,5,5\n", "both '1' and '1.png'"),
        ("a.csv", "image,x1,y1,x2,y2\n1,0.1,0.1,0.9,1\n", "pixels, not fractions"),
        ("a.csv", "image,x1,y1,x2,y2\nx,0,0,5,5\n", "names none of the images"),
        ("a.json", json.dumps(COCO).replace("80", "160"), "another size of 1.png"),
        ("a.json", json.dumps(COCO).replace("bbox", "caption"), "has no 'bbox'"),
    ],
    ids=range(7),
)
def test_bad_boxes_are_explained(photos, tmp_path, grid, name, content, problem):
    (tmp_path / name).write_text(content)
    with pytest.raises(UniterError, match=problem):
        extract(photos, tmp_path / "out", grid, SuppliedBoxes(tmp_path / name))


@pytest.fixture
def command(photos, tmp_path, resnet_weights):
    options = f"--detector grid --weights {resnet_weights} --image-size 32 --out {tmp_path}/out"
    return lambda *more: main(["extract", str(photos), *options.split(), *more])


def test_an_unreadable_image_is_listed_skipped_and_retried(command, photos, tmp_path, capsys):
    whole = (photos / "3.png").read_bytes()
    (photos / "3.png").write_bytes(whole[:60])
    (photos / "gone.jpg").symlink_to("nowhere")
    listing = tmp_path / "out" / "unreadable-0000.jsonl"

    assert command() == 0
    out, err = capsys.readouterr()
    assert "6 extracted; 2 unreadable" in out
    assert "Skipping 3.png" in err
    keys = [json.loads(line)["key"] for line in listing.read_text().splitlines()]
    assert keys == ["3.png", "gone.jpg"]

    (photos / "3.png").write_bytes(whole)
    (photos / "gone.jpg").unlink()
    assert command() == 0
    assert "1 extracted; 6 already stored." in capsys.readouterr().out
    assert not listing.exists()


def test_the_command_replaces_only_when_asked_and_alone(command, photos, capsys):
    assert command() == 0
    shutil.copy(photos / "2.png", photos / "1.png")
    assert command() == command("--replace", "--part", "0/2") == 1
    assert command("--replace") == 0
    assert "1 extracted; 6 already stored." in capsys.readouterr().out


def test_the_command_takes_its_part_from_a_launcher(command, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert command("--num-boxes", "4") == 0
    counts = {key: len(regions.boxes) for key, regions in read(tmp_path / "out").items()}
    assert counts == dict.fromkeys(KEYS[3:], 4)


def test_the_command_reads_a_table_with_other_headings(command, tmp_path):
    (tmp_path / "a.csv").write_text(CSV.replace("image", "photo"))
    assert command("--boxes", str(tmp_path / "a.csv"), "--column", "image=photo") == 0
    assert list(read(tmp_path / "out")) == ["1.png"]


@pytest.mark.parametrize(
    ("option", "problem"),
    [("--config=a.yaml", "Wrong options for the detector grid"), ("--device=abacus", "abacus")],
)
def test_the_command_explains_bad_options(command, capsys, option, problem):
    assert command(option) == 1
    assert problem in capsys.readouterr().err
