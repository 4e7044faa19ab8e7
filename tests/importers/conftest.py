import pytest

from uniter.cli.main import main
from uniter.data.examples import open_examples


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in the working folder."""
    monkeypatch.chdir(tmp_path)
    return lambda name, text: (tmp_path / name).write_text(text, encoding="utf-8")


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
