"""transformers' own SigLIP is the oracle."""

import inspect
import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import (
    AutoTokenizer,
    SiglipImageProcessorPil,
    SiglipModel,
    SiglipTextModel,
    SiglipVisionModel,
)

from uniter import CaptionSearch, PhotoSearch, UniterConfig, UniterForImageTextRetrieval
from uniter.cli.main import main
from uniter.data.store import FeatureStore, StoreWriter
from uniter.extract import build_detector, extract
from uniter.extract.detectors.siglip import Siglip
from uniter.inference.scorers import SIGLIP

TEXTS = ["A red cat", "two dogs", "hen"]
RUNTIME = {"device": "cpu", "precision": "fp32"}


@pytest.fixture
def photos(picture, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(7):
        picture(number, (80, 40)).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def cosines(siglip_model, siglip_weights, photos):
    """Return [texts, photos]."""
    processor = SiglipImageProcessorPil(size={"height": 48, "width": 48}, resample=2)
    pixels = processor([Image.open(path) for path in sorted(photos.iterdir())], return_tensors="pt")
    tokenizer = AutoTokenizer.from_pretrained(siglip_weights)
    ids = tokenizer([text.lower() for text in TEXTS], padding="max_length", max_length=64).input_ids
    outputs = siglip_model(torch.tensor(ids), **pixels)
    return (outputs.text_embeds @ outputs.image_embeds.T).numpy()


@pytest.fixture
def store(siglip_weights, photos, tmp_path):
    """Its vocabulary makes its identity differ from the plain preset's."""
    detector = build_detector("siglip", weights=siglip_weights, vocabulary=["up", "down"])
    extract(photos, tmp_path / "store", detector)
    return tmp_path / "store"


@pytest.fixture
def search(siglip_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "captions.txt").write_text("\n".join(TEXTS))
    start = f"search --weights {siglip_weights} --device cpu --precision fp32 --json --top 9"
    return lambda options: main(f"{start} {options}".split())


def assert_ranks(hits, key, names, cosines):
    order = (-cosines).argsort()
    assert [hit[key] for hit in hits] == [names[number] for number in order]
    assert [hit["score"] for hit in hits] == pytest.approx(cosines[order], abs=2e-3)


def assert_ranks_photos(hits, cosines):
    assert_ranks(hits, "image", [f"{number}.png" for number in range(7)], cosines)


@pytest.mark.parametrize("folder", ["photos", "store"])
def test_photos_rank_by_siglips_cosine(search, store, cosines, capsys, folder):
    assert search(f"--images {folder} --text hen") == 0
    printed = json.loads(capsys.readouterr().out)
    assert_ranks_photos(printed.pop("hits"), cosines[2])
    assert printed == {"query": "hen", "searched": 7, "shortlist": None, "left_out": []}


@pytest.mark.parametrize("photo", ["photos/3.png", "3.png --features store"])
def test_captions_rank_by_siglips_cosine(search, store, cosines, capsys, photo):
    assert search(f"--captions captions.txt --image {photo}") == 0
    assert_ranks(json.loads(capsys.readouterr().out)["hits"], "caption", TEXTS, cosines[:, 3])


def test_a_repeated_search_loads_only_the_querys_tower(
    siglip_weights, photos, cosines, tmp_path, monkeypatch
):
    (captions := tmp_path / "captions.txt").write_text("\n".join(TEXTS))
    options = RUNTIME | {"weights": siglip_weights}
    PhotoSearch(None, photos, **options).refresh()
    CaptionSearch(None, captions, **options).refresh()
    loaders = []
    for tower in (SiglipTextModel, SiglipVisionModel):
        loaders.append(Mock(wraps=tower.from_pretrained))
        monkeypatch.setattr(tower, "from_pretrained", loaders[-1])
    assert_ranks_photos(PhotoSearch(None, photos, **options)(TEXTS[0], 7).hits, cosines[0])
    assert [loader.call_count for loader in loaders] == [1, 0]
    hits = CaptionSearch(None, captions, **options)(photos / "0.png").hits
    assert_ranks(hits, "caption", TEXTS, cosines[:, 0])
    assert [loader.call_count for loader in loaders] == [1, 1]


def test_a_model_of_the_preset_reuses_the_features(siglip_weights, photos, tmp_path):
    assert inspect.signature(Siglip).parameters["weights"].default == SIGLIP
    PhotoSearch(None, photos, weights=siglip_weights).refresh()
    extract(photos, tmp_path / "store", build_detector("siglip", weights=siglip_weights))
    manifest = FeatureStore(tmp_path / "store").manifest
    config = UniterConfig.from_preset(
        "tiny",
        vocab_size=57,
        feature_size=16,
        detector=manifest.detector,
        box_settings=[manifest.settings],
        task={"name": "retrieval"},
    )
    UniterForImageTextRetrieval(config).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(siglip_weights).save_pretrained(tmp_path / "model")
    # Without `weights`, it could not load its detector.
    assert PhotoSearch(tmp_path / "model", photos, device="cpu")("hen").searched == 7


def test_among_supplied_boxes_the_largest_is_the_photo(
    siglip_weights, store, cosines, tmp_path, caplog
):
    source = FeatureStore(store)
    supplied = source.manifest.model_copy(update={"settings": {}})
    with StoreWriter(tmp_path / "supplied", supplied) as writer:
        for row, key in enumerate(source.keys.to_pylist()):
            moved = {
                name: np.roll(getattr(source[row], name), row, 0) for name in ("features", "boxes")
            }
            writer.add(key, replace(source[row], **moved))
    search = PhotoSearch(None, tmp_path / "supplied", weights=siglip_weights, **RUNTIME)
    assert_ranks_photos(search("hen", 7).hits, cosines[2])
    assert "only each photo's largest" in caplog.text


def test_another_siglip_shares_no_index_and_no_store(
    search, siglip_weights, store, tmp_path, capsys
):
    other = SiglipModel.from_pretrained(siglip_weights).requires_grad_(False)
    for parameter in other.text_model.head.parameters():
        parameter.neg_()
    other.save_pretrained(shutil.copytree(siglip_weights, tmp_path / "other"))
    for weights in (siglip_weights, "other"):
        assert search(f"--captions captions.txt --image photos/0.png --weights {weights}") == 0
    first, second = (json.loads(line)["hits"] for line in capsys.readouterr().out.splitlines())
    assert second[0]["score"] == pytest.approx(-first[-1]["score"], abs=1e-5)
    assert search("--images store --text hen --weights other") == 1
    assert "which other is not. Give that one in --weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--images {other} --text hen", "a new store with --detector siglip"),
        ("--captions captions.txt --image 0.jpg --features {other}", "with --detector siglip"),
        ("--images store --text hen --weights=", "loads only if you name them"),
        ("--images photos --text hen --weights bert", "of type 'bert', not 'siglip'"),
        ("--images photos --text hen --weights nowhere", "Found no weights at nowhere"),
        ("--images photos --text hen --detector dino", "--detector needs a MODEL"),
    ],
)
def test_mistakes_get_a_message(search, store, problems, tmp_path, capsys, options, message):
    (bert := tmp_path / "bert").mkdir()
    (bert / "config.json").write_text('{"model_type": "bert"}')
    (bert / "model.safetensors").touch()
    assert search(options.format(other=problems.folder / "features")) == 1
    assert message in capsys.readouterr().err
