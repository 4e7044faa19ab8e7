import json
import subprocess
import sys
from unittest.mock import Mock

import pytest

from tests.inference.search.photos import draw
from uniter.cli.main import main
from uniter.data.tables import MAX_ROWS
from uniter.errors import UniterError
from uniter.inference import caption_file
from uniter.inference.search import CaptionSearch, PhotoSearch


def search(*arguments):
    return main(["search", *map(str, arguments)])


def test_a_fresh_process_answers_without_the_training_libraries(model, predictor, photos, tmp_path):
    expected = PhotoSearch(predictor, photos, tmp_path / "index")("red cat dog")
    command = [sys.executable, "-X", "importtime", "-m", "uniter", "search", model, "--json"]
    command += ["--images", photos, "--index", tmp_path / "index", "--text", "red cat dog"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    printed = json.loads(result.stdout)
    assert printed.pop("hits")[0] == pytest.approx(expected.hits[0], abs=1e-3)
    assert printed == {"query": "red cat dog", "searched": 12, "shortlist": 8, "left_out": []}
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert imported & {"torch", "accelerate", "deepspeed"} == {"torch"}


def test_prints_each_query_and_how_it_was_answered(model, predictor, photos, capsys):
    draw(photos / "\x1b[2J\udcff.bmp", "white pig")
    first = PhotoSearch(predictor, photos)
    first.refresh()
    texts = ["--text", "white pig", "--text", "blue cow hen"]
    assert search(model, "--images", photos, *texts, "--top", 1) == 0
    out, err = capsys.readouterr()
    heading, hit, _, _, second = out.splitlines()
    assert heading == "white pig (reranked a shortlist of 8 from 13 photos)"
    assert hit.endswith(r"  \x1b[2J\udcff.bmp")
    assert second.endswith("  blue/cow hen.bmp")
    assert f"The index is in {first.index.folder}" in err


def test_finds_captions_for_a_stored_image(model, problems, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(caption_file, "open_table", opened := Mock(wraps=caption_file.open_table))
    (tmp_path / "a.csv").write_text("n,said\n1,red\n2,green\n3,blue\n4,white\n")
    photo = ["--features", problems.folder / "features", "--image", "0.jpg"]
    assert search(model, "--captions", tmp_path / "a.csv", "--column", "caption=said", *photo) == 0
    heading, best, *_ = capsys.readouterr().out.splitlines()
    assert heading == "0.jpg (scored all 4 captions)"
    assert best.endswith(f"(line {problems.colours[0] + 2})")
    assert opened.call_count == 1


def test_too_many_captions_are_refused_before_the_model_is_opened(tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text("\n" * (MAX_ROWS + 1))
    assert search(tmp_path / "no-model", "--captions", path, "--image", path) == 1
    assert "has over 10,000,000 rows" in capsys.readouterr().err
    with pytest.raises(UniterError, match="has over 10,000,000 rows"):
        CaptionSearch(tmp_path / "no-model", path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--images photos", "Give --images DIR with --text"),
        ("--images photos --text red --captions a.txt", "Give --images DIR with --text"),
        ("--images nowhere --text red", "nowhere does not exist"),
        ("--images a.txt --text red", "is not a folder"),
        ("--images empty --text red", "Found no photos"),
        ("--images photos --text=", "Cannot search for ''"),
        ("--images photos --text red --top 0", "top of 1 or more"),
        ("--images photos --text red --shortlist -1", "shortlist of 0"),
        ("--images photos --text red --index a.txt", "is a file"),
        ("--images photos --text red", "which uniter does not run"),
        ("--captions photos --image a.txt", "is not a file"),
    ],
)
def test_mistakes_get_a_message(model, photos, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("red\n")
    (tmp_path / "empty").mkdir()
    assert search(model, *arguments.split()) == 1
    assert message in capsys.readouterr().err
