"""Briefly trained models: on generated features for every task, and on photos for VQA."""

import csv
from types import SimpleNamespace

import pytest

from tests.extract.conftest import encode, fp32, grid, picture, resnet_weights  # noqa: F401
from uniter import Predictor
from uniter.extract import BoxRule, extract
from uniter.importers import import_examples

ANSWERS = ["red", "=1+1", "<script>x</script>", "```"]
TEXTS = ["what colour", "what [SEP] cat", "=dog left", "because " * 70]


@pytest.fixture(scope="session")
def album(trained, grid, picture, tmp_path_factory):  # noqa: F811
    """Six photos in two shapes, their store with seven boxes each, and a VQA model."""
    folder = tmp_path_factory.mktemp("album")
    (folder / "photos").mkdir()
    for number in range(6):
        picture(number, (80, 40) if number % 3 else (50, 50)).save(folder / f"photos/{number}.png")
    rows = [(f"{n % 6}.png", TEXTS[n % 4].strip(), ANSWERS[n // 3]) for n in range(12)]
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("image", "question", "answer", "split"), *((*r, "train") for r in rows)]
        )
    extract(folder / "photos", folder / "features", grid, BoxRule(7, 7))
    import_examples("vqa", folder / "table.csv", folder / "examples")
    data = (f"data.{name}={folder / name}" for name in ("examples", "features"))
    model = trained("vqa", *data, "task.min_answer_count=1")
    paths = {name: folder / name for name in ("photos", "features", "examples")}
    return SimpleNamespace(model=model, rows=rows, table=folder / "table.csv", **paths)


@pytest.fixture(scope="session")
def predictor(album, grid):  # noqa: F811
    return Predictor.from_pretrained(album.model, detector=grid)


@pytest.fixture(scope="session")
def same():
    """Asserts that predictions are equal, but for rounding."""

    def roughly(answer):
        numbers = {key: value for key, value in answer.items() if isinstance(value, float)}
        return answer | {key: pytest.approx(n, rel=1e-5, abs=1e-5) for key, n in numbers.items()}

    def same(actual, expected):
        assert expected
        assert actual == [list(map(roughly, answers)) for answers in expected]

    return same
