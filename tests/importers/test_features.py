import base64
import io
import json
import re
import shutil

import lmdb
import msgpack
import numpy as np
import pytest
from PIL import Image

from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.importers.features import import_features
from uniter.model.checkpoint import DETECTOR

USUAL = "feat_th0.2_max100_min10"


def arrays(rows=30, confident=12, width=8, seed=0):
    rng = np.random.default_rng(seed)
    conf = np.where(np.arange(rows) < confident, 0.9, 0.2)[:, None]
    shapes = {"features": width, "norm_bb": 6, "soft_labels": 5}
    values = {name: rng.random((rows, size)) for name, size in shapes.items()} | {"conf": conf}
    return {name: array.astype(np.float16) for name, array in values.items()}


def npz(values):
    file = io.BytesIO()
    np.savez_compressed(file, **values)
    return file.getvalue()


def packed(values):
    fields = {
        name: {"nd": True, "type": array.dtype.str, "shape": array.shape, "data": array.tobytes()}
        for name, array in values.items()
    }
    return msgpack.packb(fields)


def write_img_db(folder, images):
    encode = npz if folder.name.endswith("_compressed") else packed
    folder.mkdir(parents=True)
    with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
        for key, values in images.items():
            transaction.put(key.encode(), values if isinstance(values, bytes) else encode(values))
        transaction.put(b"__keys__", json.dumps(list(images)).encode())
    return folder


def write_npz(folder, images):
    folder.mkdir(exist_ok=True)
    for key, values in images.items():
        (folder / key).write_bytes(values if isinstance(values, bytes) else npz(values))
    return folder


def line(key, columns=6, size=(200, 100), box=(20, 10, 200, 50), rows=2, width=4):
    def cell(values):
        return base64.b64encode(np.array(values, "<f4").tobytes()).decode()

    regions = [rows, cell([box] * rows), cell(np.arange(rows * width) % 100)]
    if columns == 6:
        cells = [key, *size, *regions]
    else:
        cells = [key, *size[::-1], "", cell([0.5] * rows), "", "", *regions]
        cells += [cell([[0.25, 0.25, 0.5]] * rows), "AAAA", "AAAA"] * (columns == 13)
    return "\t".join(map(str, cells)) + "\r\n"


def counts(folder):
    store = FeatureStore(folder)
    return dict(zip(store.keys.to_pylist(), store.counts.tolist(), strict=True))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def tsv(tmp_path):
    def tsv(*lines, name="features.tsv"):
        (tmp_path / name).write_text("".join(lines), encoding="utf-8")
        return tmp_path / name

    return tsv


@pytest.mark.parametrize(
    ("format", "source"),
    [
        ("img-db", "img_db/nlvr2_dev"),
        ("img-db", f"img_db/nlvr2_dev/{USUAL}_compressed"),
        ("npz", "npz/nlvr2_dev"),
    ],
)
def test_the_originals_files(real_data, out, format, source):
    folder = real_data / "uniter-lmdb"
    before = sorted(folder.rglob("*"))
    assert import_features(format, folder / source, out).imported == 8
    assert sorted(folder.rglob("*")) == before
    nbb = json.loads((folder / "img_db/nlvr2_dev/nbb_th0.2_max100_min10.json").read_text())
    assert counts(out) == nbb
    store = FeatureStore(out)
    assert store.manifest.detector == DETECTOR
    for row, key in enumerate(store.keys.to_pylist()):
        with np.load(folder / "npz/nlvr2_dev" / key) as file:
            source = {name: file[name][: nbb[key]] for name in file}
        assert np.array_equal(store[row].features, source["features"])
        assert np.array_equal(store[row].boxes, source["norm_bb"][:, :4])
        assert np.array_equal(store[row].confidences, source["conf"][:, 0])
        assert np.array_equal(store[row].soft_labels, source["soft_labels"])


def test_a_real_tsv_has_the_sizes_of_its_photos(real_data, out):
    folder = real_data / "formats/bottom-up-tsv"
    summary = import_features("bottom-up-tsv", folder / "train2014_obj36.tsv", out)
    assert "of 10 images" in str(summary) and "MRC cannot" in str(summary)
    store = FeatureStore(out)
    assert (store.manifest.feature_size, store.manifest.num_classes) == (2048, 0)
    for row, key in enumerate(store.keys.to_pylist()):
        with Image.open(folder / "images" / f"{key}.jpg") as photo:
            assert (store[row].width, store[row].height) == photo.size
        assert store[row].boxes[:, 2:].max(0) == pytest.approx([1, 1], abs=0.01)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (USUAL, [10, 12, 100, 3]),
        ("all_compressed", [10, 12, 100, 3]),
        ("feat_th0.1_max20_min5", [20, 20, 20, 3]),
        ("feat_numbb100", [30, 30, 100, 3]),
    ],
)
def test_the_databases_name_decides_the_cut(tmp_path, out, name, expected):
    images = {"a": arrays(30, 2), "b": arrays(30, 12), "c": arrays(120, 110), "d": arrays(3, 0)}
    import_features("img-db", write_img_db(tmp_path / "gt_length" / name, images).parent, out)
    assert list(counts(out).values()) == expected
    assert FeatureStore(out).manifest.settings["boxes"] == "detected"


def test_an_nbb_file_is_followed(tmp_path, out):
    source = write_img_db(tmp_path / USUAL, {"a": arrays(), "b": arrays()})
    (tmp_path / "nbb_th0.2_max100_min10.json").write_text('{"a": 13}')
    import_features("img-db", source, out)
    assert counts(out) == {"a": 13, "b": 12}


@pytest.mark.parametrize(
    ("key", "origin"),
    [
        ("vcr_gt_val_a.npz", "true"),
        ("visual_grounding_coco_gt_000000000042.npz", "true"),
        ("visual_grounding_det_coco_000000000042.npz", "detected by MAttNet"),
    ],
)
def test_given_boxes_are_kept_whole_from_either_format(tmp_path, out, key, origin):
    images = {key: {name: arrays()[name] for name in ("features", "norm_bb")}}
    import_features("npz", write_npz(tmp_path / "npz", images), out)
    again = import_features("img-db", write_img_db(tmp_path / "feat_numbb100", images), out)
    assert (counts(out), again.already_stored) == ({key: 30}, 1)
    assert FeatureStore(out).manifest.settings["boxes"] == origin


@pytest.mark.parametrize("columns", [6, 10, 13])
def test_each_tsv_layout(tsv, out, columns):
    import_features("bottom-up-tsv", tsv("\ufeff", line("42", columns), "\n"), out)
    assert counts(out) == {"42": 2}
    regions = FeatureStore(out)[0]
    assert (regions.width, regions.height) == (200, 100)
    assert regions.boxes[0] == pytest.approx([0.1, 0.1, 1, 0.5])
    assert regions.features.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert regions.confidences.tolist() == [1 if columns == 6 else 0.5] * 2
    if columns == 13:
        assert regions.soft_labels.tolist() == [[0.25, 0.25, 0.5]] * 2
    else:
        assert regions.soft_labels is None


def test_a_tsv_line_with_100_full_boxes(tsv, out):
    import_features("bottom-up-tsv", tsv(line("1", rows=100, width=2048)), out)
    assert FeatureStore(out)[0].features.shape == (100, 2048)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (line("2", size=(100, 200)), "x=200 and y=50, in an image 100 wide.*width comes first"),
        (line("2", 10, size=(100, 200)), "height comes first"),
        (line("2", width=3), "feature_size 3"),
        (line("2", 13), "num_classes 3"),
        (line("2")[:-9], "cannot be read"),
        (line("2")[:-9] + "!" + line("2")[-9:], "base64"),
        (line("2").replace("\t2\t", "\t3\t"), "cannot be read"),
        (line("2", box=(0, 0, np.nan, 1)), "NaN"),
        (line("1", box=(0, 0, 1, 1)), "repeats '1', with other boxes"),
        ("2\t200\t100", "3 columns"),
    ],
)
def test_a_bad_tsv_line_is_named_and_does_not_block_the_rest(tsv, out, caplog, bad, message):
    source = tsv(line("0"), line("1"), bad, "\n", line("2"))
    for imported, already_stored in [(3, 0), (0, 3)]:
        caplog.clear()
        summary = import_features("bottom-up-tsv", source, out)
        assert (summary.imported, summary.already_stored) == (imported, already_stored)
        assert "Left out 1 flawed" in str(summary)
        assert re.search(f"features.tsv, line 3.*{message}", caplog.text)
    assert list(counts(out)) == ["0", "1", "2"]


def test_a_first_line_that_is_cut_anywhere_does_not_decide_the_layout(tsv, tmp_path):
    whole = line("1", rows=1, width=6).rstrip()
    for length in range(1, len(whole), 3):
        source = tsv(whole[:length], "\n", whole)
        summary = import_features("bottom-up-tsv", source, tmp_path / str(length))
        assert (summary.imported, summary.flawed, summary.manifest.feature_size) == (1, 1, 6)


def test_flaws_that_are_the_rule_are_refused(tsv, out):
    swapped = [line(str(number), size=(100, 200)) for number in range(1, 40)]
    with pytest.raises(UniterError, match=r"line 1.*width comes first"):
        import_features("bottom-up-tsv", tsv(*swapped), out)
    assert not out.exists()
    with pytest.raises(UniterError, match=r"too many to leave out.*line 2.*width comes first"):
        import_features("bottom-up-tsv", tsv(line("0"), *swapped), out)


def test_other_features_under_a_stored_key_are_refused(tmp_path, out):
    images = {"a.npz": arrays(), "b.npz": arrays()}
    import_features("npz", write_npz(tmp_path / "npz", images), out)
    images["b.npz"]["features"] += 1
    with pytest.raises(UniterError, match=r"already has an image 'b\.npz', with other features"):
        import_features("npz", write_npz(tmp_path / "npz", images), out)


def test_a_source_of_another_width_is_refused(tsv, out):
    sources = [tsv(line("1"), name="a.tsv"), tsv(line("2", width=5), name="b.tsv")]
    with pytest.raises(UniterError, match=r"b\.tsv has feature_size 5"):
        import_features("bottom-up-tsv", sources, out)


def test_several_sources_share_a_store_unless_a_key_means_two_images(tsv, out):
    sources = [tsv(line("1"), line("2"), name="a.tsv"), tsv(line("2"), line("3"), name="b.tsv")]
    assert "Skipped 1 images" in str(import_features("bottom-up-tsv", sources, out))
    assert list(counts(out)) == ["1", "2", "3"]
    with pytest.raises(UniterError, match=r"line 2.*already has an image '3'"):
        import_features("bottom-up-tsv", tsv(line("4"), line("3", box=(0, 0, 1, 1))), out)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (npz(arrays())[:500], "cannot be read"),
        (arrays() | {"features": np.array([print] * 30)}, "Object arrays"),
        (arrays() | {"conf": np.ones(29)}, "differ in length"),
        (arrays() | {"norm_bb": np.full((30, 6), 99)}, "in pixels"),
        (arrays(width=7), "feature_size 7"),
        ({"x": np.ones(3)}, "lacks 'conf'"),
    ],
    ids=range(6),
)
def test_a_bad_npz_is_named(tmp_path, out, caplog, bad, message):
    source = write_npz(tmp_path / "npz", {"._a.npz": b"macOS", "a.npz": arrays(), "b.npz": bad})
    assert import_features("npz", source, out).flawed == 1
    assert re.search(f"b.npz.*{message}", caplog.text)
    assert counts(out) == {"a.npz": 12}


def test_true_and_detected_boxes_do_not_share_a_store(tmp_path, out):
    source = write_npz(tmp_path / "npz", {"vcr_gt_val_a.npz": arrays(), "vcr_val_a.npz": arrays()})
    with pytest.raises(UniterError, match=r"vcr_val_a.npz has settings.*another folder"):
        import_features("npz", source, out)


@pytest.mark.parametrize(
    "bad",
    [packed(arrays())[:-5], b"\x01", packed({"conf": np.array([{}])})],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_img_db_record_is_named(tmp_path, out, caplog, bad):
    import_features("img-db", write_img_db(tmp_path / USUAL, {"a": arrays(), "b": bad}), out)
    assert "key 'b' cannot be read" in caplog.text
    assert counts(out) == {"a": 12}


@pytest.mark.parametrize("size", [0, 100, 4200, 8192, -4096, -1])
def test_a_cut_off_database_is_refused_before_anything_is_written(tmp_path, out, size):
    whole = write_img_db(tmp_path / "whole" / USUAL, {key: arrays(width=200) for key in "abc"})
    cut = shutil.copytree(whole, tmp_path / "cut" / USUAL)
    (cut / "data.mdb").write_bytes((whole / "data.mdb").read_bytes()[:size])
    with pytest.raises(UniterError, match=r"cut/.*data\.mdb is cut off"):
        import_features("img-db", [whole, cut], out)
    assert not out.exists()


def test_wrong_sources_and_formats(tmp_path, tsv, out):
    for name in (USUAL, "feat_numbb36", "nlvr2_dev.db"):
        write_img_db(tmp_path / "several" / name, {"a": arrays()})
    once = write_img_db(tmp_path / "once" / USUAL, {"a": arrays()})
    for format, source, message in [
        ("img-db", tmp_path / "several", "Give one of them: feat_numbb36, feat_th"),
        ("img-db", tmp_path / "several/nlvr2_dev.db", "use the format txt-db"),
        ("img-db", [once.parent, once], "given twice"),
        ("img-db", tmp_path / "absent", "holds no LMDB"),
        ("npz", tmp_path, "no npz files"),
        ("bottom-up-tsv", tmp_path, "not a file"),
        ("bottom-up-tsv", tsv("\n"), "holds no images"),
        ("npz", [], "at least one"),
        ("h5", tmp_path, "Choose from img-db, npz"),
    ]:
        with pytest.raises(UniterError, match=message):
            import_features(format, source, out)
