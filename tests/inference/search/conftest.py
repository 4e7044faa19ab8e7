import pytest

from tests.extract.conftest import picture, save_text_model, siglip_model, siglip_weights  # noqa: F401
from tests.inference.search.photos import Reader, draw
from tests.runs import finetune
from uniter import Predictor
from uniter.extract import BoxRule
from uniter.files import read_json, write_json


@pytest.fixture(scope="session")
def model(problems, tmp_path_factory):
    """Its detector is "generated", so a search that tries to load it fails."""
    run = tmp_path_factory.mktemp("search") / "run"
    settings = ["task.contrastive=true", "task.shortlist=8", "steps=60"]
    assert finetune(problems.config("retrieval"), run, *settings) == 0
    config = run / "model" / "config.json"
    write_json(config, read_json(config) | {"box_settings": [vars(BoxRule())]})
    return config.parent


@pytest.fixture
def reader():
    return Reader()


@pytest.fixture
def predictor(model, reader):
    return Predictor.from_pretrained(model, "cpu", detector=reader)


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    for colour in ("red", "green", "blue"):
        for kinds in ("cat dog", "cow hen", "pig cat hen", "dog cow"):
            draw(folder / colour / f"{kinds}.bmp", f"{colour} {kinds}")
    return folder
