import json

import pytest

from uniter.cli.main import main
from uniter.data.examples import open_examples
from uniter.extract.supplied_boxes import SuppliedBoxes


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")

    return write


@pytest.fixture
def write_json(write):
    """Writes each value on its own line."""
    return lambda name, *values: write(name, "\n".join(map(json.dumps, values)))


@pytest.fixture
def true_boxes(tmp_path):
    """An image's boxes from the last import, in pixels, as `uniter extract --boxes` reads them."""

    def true_boxes(key, width, height):
        boxes = SuppliedBoxes(tmp_path / "out" / "boxes.jsonl")
        boxes.match([key])
        return (boxes.normalised(key, width, height) * ([width, height] * 2)).round(3).tolist()

    return true_boxes


@pytest.fixture
def imported(tmp_path):
    """Runs `uniter import`, and returns the table's columns."""

    def imported(*arguments):
        out = tmp_path / "out"
        assert main(["import", *map(str, arguments), "--out", str(out), "--overwrite"]) == 0
        return open_examples(out).read().to_pydict()

    return imported


@pytest.fixture
def refused(tmp_path, capsys):
    """Runs `uniter import`, and returns its error message."""

    def refused(*arguments):
        out = tmp_path / "refused"
        assert main(["import", *map(str, arguments), "--out", str(out)]) == 1
        assert not list(out.glob("*"))
        return capsys.readouterr().err

    return refused
