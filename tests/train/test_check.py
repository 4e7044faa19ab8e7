import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import yaml
from transformers import BertTokenizer

from tests.runs import finetune, pretrain
from uniter.bench.generated import SPECIAL_TOKENS
from uniter.cli.main import main
from uniter.data.examples import write_examples
from uniter.data.store import Manifest, Regions, StoreWriter
from uniter.model.config import UniterConfig
from uniter.tasks.pretraining_model import UniterForPreTraining

WORDS = [*SPECIAL_TOKENS, "a", "cat", "dog"]
DETECTOR = {"name": "ours"}


def photo(number):
    rng = np.random.default_rng(number)
    boxes = np.sort(rng.random((4, 2, 2)), axis=1).reshape(4, 4)
    return Regions(rng.normal(size=(4, 16)), boxes, np.ones(4), rng.dirichlet([1] * 3, 4))


def photos(count=8, first=0):
    return {f"{i}.jpg": photo(first + i) for i in range(count)}


def write_store(folder, images, detector=DETECTOR):
    width = next(iter(images.values())).features.shape[1]
    manifest = Manifest(detector=detector, feature_size=width, num_classes=3)
    with pytest.MonkeyPatch.context() as patch, StoreWriter(folder, manifest, 0, 100) as store:
        # Another program's store can hold values that our writer would refuse.
        patch.setattr(np, "isfinite", lambda values: np.ones(1, bool))
        for key, regions in images.items():
            store.add(key, regions)
    return folder


def write_tokenizer(folder, words=WORDS, **options):
    BertTokenizer(vocab={w: i for i, w in enumerate(words)}, **options).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("model"))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"intermediate_size": 8, "feature_size": 16, "num_region_classes": 3}
    config = UniterConfig(**sizes, vocab_size=len(WORDS), detector=DETECTOR)
    UniterForPreTraining(config).save_pretrained(folder)
    return folder


@pytest.fixture
def data_set(tmp_path):
    """The images 0 and 1 are for validation. `more` is (image, text, split)."""

    def write(name="own", images=None, more=(), detector=DETECTOR):
        images = images or photos()
        rows = [(key, "a cat", "val" if i < 2 else "train") for i, key in enumerate(images)]
        table = (
            {"id": f"row{i}", "images": [key], "text": text, "split": split, "label": f"{i % 2}"}
            for i, (key, text, split) in enumerate([*rows, *more])
        )
        write_examples(tmp_path / name / "examples", table, {"label": pa.string()})
        write_store(tmp_path / name / "features", images, detector)
        return {part: str(tmp_path / name / part) for part in ("examples", "features")}

    return write


@pytest.fixture
def config(tmp_path, model):
    def write(data, **settings):
        settings |= {"output": str(tmp_path / "run"), "steps": 3, "examples_per_step": 4}
        settings |= {"data": data, "model": {"checkpoint": str(model)}, "precision": "fp32"}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        return tmp_path / "config.yaml"

    return write


@pytest.fixture
def check(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["check", *map(str, arguments), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == (report["faults"] > 0)
        return report

    return run


def summary(report):
    return sorted((f["kind"], f["severity"], f["count"]) for f in report["findings"])


def test_a_sound_run_and_its_epochs(config, data_set, check, tmp_path):
    # Both data sets number their files, so they share names but no image.
    other = data_set("other", photos(14, first=50)) | {"mix": {"mlm": 2}}
    report = check(config({"own": data_set(), "other": other}), "steps=12")
    assert (report["findings"], report["complete"]) == ([], True)
    assert report["run"]["data"] == {
        "own": {"examples": 6, "epochs": 48 * 0.75 / 6},
        "other": {"examples": 12, "epochs": 48 * 0.25 / 12},
    }
    assert not (tmp_path / "run").exists()


def test_all_findings_are_listed_at_once(config, data_set, check, tmp_path, capsys):
    images = photos()
    images["2.jpg"] = replace(photo(2), boxes=640 * photo(2).boxes)
    images["3.jpg"] = replace(photo(3), boxes=photo(3).boxes[:, [2, 1, 0, 3]])
    images["4.jpg"].features[1, 1] = np.nan
    images["5.jpg"].features[:] = 0
    more = [("lost.jpg", "a", "train"), ("gone.jpg", "a", "train"), ("away.jpg", "a", "val")]
    more += [("later.jpg", "a", "test"), ("6.jpg", "\u200b", "train"), ("6.jpg", "x y", "train")]
    more += [("6.jpg", "a " * 61, "train"), ("0.jpg", "dog", "train")]
    path = config({"own": data_set(images=images, more=more, detector={"name": "other"})})
    [shard] = (tmp_path / "own" / "features").glob("*.tar")
    intact = images["7.jpg"].features.astype("<f2").tobytes()
    shard.write_bytes(shard.read_bytes().replace(intact, intact[::-1]))

    assert summary(report := check(path)) == [
        ("bad-boxes", "fault", 2),
        ("blank-features", "warning", 1),
        ("cut-texts", "warning", 1),
        ("damaged-features", "fault", 1),
        ("detector-mismatch", "fault", 1),
        ("empty-texts", "fault", 1),
        ("leaked-images", "fault", 1),
        ("missing-images", "fault", 1),
        ("missing-images", "fault", 2),
        ("missing-images", "warning", 1),
        ("non-finite-features", "fault", 1),
        ("unknown-words", "warning", 1),
    ]
    assert report["complete"]
    assert main(["check", str(path)]) == 1
    printed = capsys.readouterr().out
    for part in ("'row8' (lost.jpg); 'row9' (gone.jpg)", "--only-in", f"'4.jpg' in {shard.name}"):
        assert part in printed


def test_ids_past_the_vocabulary(config, data_set, check, tmp_path):
    larger = write_tokenizer(tmp_path / "larger", [*WORDS, "hen"])
    path = config({"own": data_set(more=[("5.jpg", "a hen", "train")])})
    report = check(path, f"model.tokenizer={larger}")
    assert summary(report) == [
        ("ids-past-vocabulary", "fault", 1),
        ("tokenizer-mismatch", "fault", 1),
    ]
    assert not report["complete"]


@pytest.mark.parametrize(
    ("words", "lower", "message"),
    [([*WORDS[:-2], "dog", "cat"], True, "6 is 'dog', not 'cat'"), (WORDS, False, "letter case")],
)
def test_another_tokenizer_of_one_size(config, data_set, check, capsys, words, lower, message):
    path = config({"own": data_set()})
    other = write_tokenizer(path.parent / "other", words, do_lower_case=lower)
    [finding] = check(path, f"model.tokenizer={other}")["findings"]
    assert finding["kind"] == "tokenizer-mismatch"
    assert pretrain(path, path.parent / "run", f"model.tokenizer={other}") == 1
    assert message in capsys.readouterr().err


def test_what_only_the_task_can_find_is_listed_beside_the_rest(config, data_set, check):
    path = config({"own": data_set(more=[("lost.jpg", "a", "train")])}, tokens_per_pack=3)
    first, second = check(path)["findings"]
    assert first["kind"] == "missing-images"
    assert "Raise tokens_per_pack" in second["problem"]


def test_data_is_checked_before_its_model_exists(config, data_set, check):
    path = config(data_set(more=[("lost.jpg", "a", "train")]), task="classification")
    kinds = [kind for kind, *_ in summary(check(path, "model.checkpoint=./absent"))]
    assert kinds == ["missing-images", "unreadable-model"]


def test_a_preset_by_name(check, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    report = check("finetune/flickr8k", "model.checkpoint=./absent")
    assert [kind for kind, *_ in summary(report)] == ["unreadable-model", "unreadable-store"]
    assert main(["check", "flickr8k"]) == 1
    assert "pretrain/flickr8k or finetune/flickr8k" in capsys.readouterr().err


@pytest.mark.parametrize("case", ["renamed", "extracted again"])
def test_a_leak_into_another_data_set(config, data_set, check, tmp_path, capsys, case):
    again = replace(photo(1), features=photo(1).features + 0.01)
    name, copy = ("x/copy.png", photo(1)) if case == "renamed" else ("1.jpg", again)
    images = {f"other{i}.jpg": photo(50 + i) for i in range(6)} | {name: copy}
    path = config({"own": data_set(), "other": data_set("other", images)})
    [finding] = check(path, "--leaks", tmp_path / "lists")["findings"]
    assert (finding["severity"], finding["examples"]) == ("fault", ["'row1' (1.jpg)"])
    assert (tmp_path / "lists" / "other.txt").read_text() == f"{name}\n"
    assert pretrain(path, tmp_path / "run") == 1
    assert "leaked-images" in capsys.readouterr().err


@pytest.mark.parametrize(("held_out", "severity"), [(20, "fault"), (120, "warning")])
def test_a_stray_copy_within_a_data_set(config, data_set, check, held_out, severity):
    more = [("1.jpg", "dog", "val")] * held_out
    path = config({"own": data_set(images=photos() | {"copy.jpg": photo(0)}, more=more)})
    assert summary(check(path)) == [("leaked-images", severity, 1)]


@pytest.mark.parametrize(
    ("task", "row", "expected"),
    [
        ("classification", ("5.jpg", "a dog", "val"), ("shared-images", "warning", 1)),
        ("classification", ("5.jpg", "A  cat", "val"), ("leaked-examples", "fault", 1)),
        ("classification", ("5.jpg", "a cat", "testA"), ("leaked-examples", "fault", 1)),
        ("retrieval", ("5.jpg", "a dog", "test"), ("leaked-images", "fault", 1)),
    ],
)
def test_the_task_decides_what_a_leak_is(config, data_set, check, caplog, task, row, expected):
    path = config(data_set(more=[row]), task=task)
    assert summary(check(path)) == [expected]
    assert finetune(path, path.parent / "run") == (expected[1] == "fault")
    assert ("shared-images" in caplog.text) == (expected[1] == "warning")


def test_boxes_in_pixels_stop_a_run_before_step_one(config, data_set, tmp_path, capsys):
    images = {key: replace(r, boxes=640 * r.boxes) for key, r in photos(50).items()}
    assert pretrain(config({"own": data_set(images=images)}), tmp_path / "run") == 1
    assert "32 of 32 sampled images have boxes that leave" in capsys.readouterr().err


def test_one_store(check, tmp_path):
    store = write_store(tmp_path / "store", photos(201))
    report = check(store)
    assert (report["findings"], report["stores"][0]["regions"]) == ([], 804)
    for suffix in (".tar", ".index.parquet"):
        shutil.copy(store / f"0000-000002{suffix}", store / f"0001-000000{suffix}")
    assert summary(check(store)) == [("repeated-keys", "warning", 1)]
    (store / "0000-000000.tar").unlink()
    (store / "0000-000001.tar").write_bytes(b"cut")
    assert summary(check(store)) == [("damaged-shards", "fault", 2)]


def test_two_stores(check, tmp_path):
    def regions(boxes, features):
        return Regions(np.array(features), np.array(boxes), np.ones(2), np.eye(3)[:2])

    ours = regions([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]], [[1, 0], [0, 1]])
    theirs = regions([[0.5, 0.5, 1, 0.6], [0, 0, 0.5, 0.4]], [[0, 2], [3, 4]])
    first = write_store(tmp_path / "first", {"COCO_val2014_000000000042.jpg": ours, "b": ours})
    second = write_store(tmp_path / "second", {"c": ours, "000000000042.jpg": theirs})
    expected = {"shared_images": 1, "box_iou": 0.5, "matched_share": 0.5, "feature_cosine": 0.6}
    comparison = check(first, second)["comparison"]
    assert {key: comparison[key] for key in expected} == pytest.approx(expected)

    wider = write_store(tmp_path / "wider", {"b": photo(0)})
    assert check(first, wider)["comparison"]["feature_cosine"] is None
    assert summary(check(second, wider)) == [("cannot-compare", "fault", 1)]
    assert main(["check", str(first), str(wider)]) == 0
