"""Whole runs of `fit`, on photos of one colour each, with a tiny detector and model."""

import subprocess
import sys
import zipfile
from functools import partial
from html.parser import HTMLParser
from unittest.mock import ANY

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import uniter
from tests.extract.conftest import save_text_model, siglip_model, siglip_weights  # noqa: F401
from tests.runs import interrupted_copy, log_lines, weights
from uniter import auto
from uniter.cli.main import main
from uniter.data.examples import ExampleTable
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.extract import build_detector
from uniter.extract.detectors.text_vectors import TextEmbedder
from uniter.tasks.finetuning.predictions import write_csv

COLOURS = ["red", "green", "blue"]
PHOTOS = {f"{number}.png": COLOURS[number % 3] for number in range(36)}
MARKUP = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, out):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((out / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos") / "inner"
    folder.mkdir()
    for number, (name, colour) in enumerate([*PHOTOS.items(), ("unnamed.png", "white")]):
        image = Image.new("RGB", (48, 48), colour)
        image.paste("grey", (number, 0, number + 4, 4))
        image.save(folder / name)
    return folder.parent


@pytest.fixture(scope="module")
def detector(siglip_weights):  # noqa: F811
    return build_detector("siglip", weights=siglip_weights)


@pytest.fixture(scope="module")
def settings(problems):
    folder = problems.folder
    return [
        f"model={{preset: {folder}/model.json, from_scratch: true, tokenizer: {folder}/tokenizer}}",
        "probe={sentence_encoder: null, aligned: false}",
        *("steps=4", "validate_every=2", "save_every=2", "examples_per_step=8"),
    ]


@pytest.fixture
def fit(tmp_path, photos, detector, settings, monkeypatch):
    """Fit a table of these rows. The curves take seconds to draw, and so are left out."""
    monkeypatch.setattr("uniter.inference.report._draw", lambda panels, path: path.touch())

    def fit(rows, out="run", images=photos, **options):
        options = {"detector": detector, "settings": settings} | options
        return uniter.fit(
            write_csv(tmp_path / "table.csv", rows), images, tmp_path / out, **options
        )

    return fit


def labels(header="label", label=str):
    return [("photo", header), *((name, label(colour)) for name, colour in PHOTOS.items())]


def test_the_command_respects_splits_and_reports(
    tmp_path, photos, detector, settings, monkeypatch, capsys
):
    monkeypatch.setattr(auto, "choose_detector", lambda store, name: {"tiny": detector}[name])
    rows = [["Bild", "Frage", "Antwort", "split"]]
    for number, (name, colour) in enumerate(PHOTOS.items()):
        rows += [
            [name, f"what colour {MARKUP}?", colour, ["val", "test", *["train"] * 4][number // 6]]
        ]
    rows[1][2] = f"<b>{MARKUP}"
    table, out = write_csv(tmp_path / "table.csv", rows), tmp_path / "run"
    command = ["fit", str(table), "--images", str(photos), "--out", str(out), "--detector", "tiny"]
    assert main([*command, *settings]) == 0

    said = " ".join(capsys.readouterr().out.split())
    assert "vqa" in said and "question='Frage'" in said
    assert "baseline, held out 0.8333 model, held out 0.8333 model, test 1.0000" in said
    page = Page(out)
    assert f"<b>{MARKUP}" in page.text and "inner/0.png" in page.text and "0.8333" in page.text
    assert page.tags.count("img") == 2 and "script" not in page.tags
    store = FeatureStore(out / "features")
    assert set(store.keys.to_pylist()) == {f"inner/{name}" for name in PHOTOS}
    assert store.manifest.num_classes == 0

    monkeypatch.chdir(photos)
    assert main(["finetune", str(out / "config.yaml"), f"output={tmp_path / 'by-hand'}"]) == 0
    torch.testing.assert_close(weights(tmp_path / "by-hand"), weights(out))


def test_photos_and_labels_alone_fit_resume_and_refuse_changes(fit, tmp_path, photos):
    run, photo = tmp_path / "run", photos / "inner" / "2.png"
    assert fit(labels())(photo)[0]["label"] == "blue"
    table = ExampleTable(run / "examples")
    assert table.splits == ["train", "val"] and 2 <= len(table.rows("val")) <= 8

    resumed = interrupted_copy(run, tmp_path / "moved", step=2)
    with (resumed / "config.yaml").open("a") as config:
        config.write("# the user's remark\n")
    fit(labels(), "moved")
    assert log_lines(resumed, "train")[:2] == log_lines(run, "train")[:2]
    assert log_lines(resumed, "validation") == log_lines(run, "validation")
    assert "remark" in (resumed / "config.yaml").read_text()

    with pytest.raises(UniterError, match=r"other rows or photos.*another --out"):
        fit(labels()[:-1])
    with pytest.raises(UniterError, match="other minutes"):
        fit(labels(), minutes=3)


def test_a_corrected_table_goes_on_from_a_zip_with_several_labels(fit, tmp_path, photos, capsys):
    with zipfile.ZipFile(archive := tmp_path / "photos.zip", "w") as file:
        for path in photos.glob("*/*"):
            file.write(path, path.name)
    with pytest.raises(UniterError, match="have the label 'one'"):
        fit(labels(label=lambda _: "one"), images=archive)
    predictor = fit(labels("tags", lambda colour: f"{colour}|any"), images=archive)
    assert "36 already stored" in capsys.readouterr().out
    assert {answer["label"] for answer in predictor(photos / "inner/0.png")} == {"red", "any"}


def test_a_dataframe_holds_its_photos_and_a_change_to_it_is_noticed(
    fit, tmp_path, photos, detector, settings
):
    images = [Image.open(photos / "inner" / name).convert("RGB") for name in PHOTOS]
    frame = pytest.importorskip("pandas").DataFrame({"Bild": images, "label": PHOTOS.values()})
    run = partial(uniter.fit, frame, out=tmp_path / "run", detector=detector, settings=settings)
    predictor = run()
    assert predictor.batch(frame.assign(label="")[:3], top=1) == [
        [{"label": colour, "score": ANY}] for colour in COLOURS
    ]
    assert predictor.embed(images[:2], "what").shape == (2, predictor.model.config.hidden_size)
    images[0].putpixel((9, 9), (1, 2, 3))
    with pytest.raises(UniterError, match="other rows or photos"):
        run()


def test_a_number_is_learned(fit, tmp_path, photos):
    predictor = fit(labels("price", {"red": 10.5, "green": 20.5, "blue": 40.5}.get))
    assert predictor(photos / "inner/2.png")[0]["value"] == pytest.approx(40.5, abs=2)
    assert "figure" in Page(tmp_path / "run").tags


def test_captions_start_from_siglip(fit, tmp_path, photos, detector, settings, monkeypatch, capsys):
    def encode(self, texts):
        return np.eye(16, dtype=np.float32)[[len(text) % 16 for text in texts]]

    monkeypatch.setitem(detector.identity, "weights", "google/siglip2-base-patch16-224")
    monkeypatch.setattr(TextEmbedder, "width", 16)
    monkeypatch.setattr(TextEmbedder, "_encode", encode)
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "cache"))
    predictor = fit(labels("caption"), settings=[*settings, "probe.aligned=true"])
    start = log_lines(tmp_path / "run", "validation")[0]["retrieval/mean_recall"]
    assert predictor.task == "retrieval"
    assert f"baseline, held out {start:.4f}" in " ".join(capsys.readouterr().out.split())
    assert "which it ranks" in Page(tmp_path / "run").text
    vectors = predictor.embed(texts=COLOURS), predictor.embed(photos / "inner" / "0.png")
    assert [side.shape for side in vectors] == [(3, 16), (1, 16)]

    monkeypatch.setitem(detector.identity, "name", "grid")
    with pytest.raises(UniterError, match="Leave out --detector"):
        fit(labels("caption"), "other")


@pytest.mark.parametrize("name", ["config.yaml", "report.html", "fit.json", "features"])
def test_a_users_file_is_left_alone(fit, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    with pytest.raises(UniterError, match="fit did not make it"):
        fit(labels())
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["{}"]


@pytest.mark.parametrize(
    "options, message",
    [({"settings": ["stepz=1"]}, "'steps'"), ({"minutes": 0}, "above 0"), ({"task": "x"}, "vqa")],
)
def test_bad_options_write_nothing(fit, tmp_path, options, message):
    with pytest.raises(UniterError, match=message):
        fit(labels(), **options)
    assert not (tmp_path / "run").exists()


def test_importing_uniter_stays_light():
    program = "import sys, uniter; assert not {'torch', 'uniter.auto'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_settings_in_a_dict_and_a_callback(fit, tmp_path, settings):
    chosen = {key: yaml.safe_load(value) for key, value in (s.split("=") for s in settings[:2])}
    chosen |= {"epochs": 2, "examples_per_step": 8, "optimizer.learning_rate": 1e-5}
    chosen["optimizer.schedule"] = "cosine"
    fit(labels(), settings=chosen, callback=lambda line: line["step"] == 3)
    config = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert (config["epochs"], config["optimizer"]["learning_rate"]) == (2, 1e-5)
    assert log_lines(tmp_path / "run", "train")[-1]["step"] == 3
