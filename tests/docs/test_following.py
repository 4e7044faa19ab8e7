"""The README, the tutorial and the pages that go on from it, run as they are written."""

import csv
import json
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from tests.docs.pages import blocks, commands, run_python
from uniter.cli.main import main
from uniter.demo.scenes import Scene
from uniter.fusion import FUSIONS
from uniter.importers import import_examples
from uniter.objectives import OBJECTIVES
from uniter.tasks.registry import TASKS

NEW = Scene("red", "square", "white", (60, 70, 40))


def indoors(text):
    """The pages speak of rooms."""
    return text.replace("ground", "wall").replace("square", "chair")


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    """Work in a folder with generated photos and tables, the latter as the README shows them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "cache"))
    rng = np.random.default_rng(0)
    drawn = [Scene.random(rng) for _ in range(40)]
    scenes = {f"{scene.ground}/{number}.jpg": scene for number, scene in enumerate(drawn)}
    [sample] = [block.text for block in blocks("README.md") if block.language == "csv"]
    Path("sample.csv").write_text(sample)
    assert import_examples("vqa", "sample.csv", "sample").unlabelled == {}

    questions, captions = [sample.splitlines()[0].split(",")], [["image", "caption"]]
    for name, scene in scenes.items():
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        scene.draw().save(Path("photos", name))
        questions += [[name, *map(indoors, pair)] for pair in scene.questions()]
        captions += [[name, indoors(caption)] for caption in scene.captions()]
    NEW.draw().save("new.jpg")
    for file, rows in (("questions.csv", questions), ("captions.csv", captions)):
        with Path(file).open("w", encoding="utf-8-sig", newline="") as table:
            csv.writer(table).writerows(rows)
    return scenes


def follow(page, capsys):
    """Run a page. Return what was printed, in a list under each command's name or "python"."""
    printed, names = {}, {"__name__": "manual"}
    for block in blocks(page):
        assert block.language in ("sh", "python", "csv", "yaml")
        if block.language == "yaml":  # its first line is a comment with the file's name
            Path(block.text.split()[1]).write_text(block.text)
        if block.runs and block.language == "python":
            run_python(block.text, names)
            printed.setdefault("python", []).append(capsys.readouterr().out)
        for words in commands(block.text) if block.runs and block.language == "sh" else ():
            assert words[0] == "uniter", f"Mark the block with {words} as not run"
            status, (out, error) = main(words[1:]), capsys.readouterr()
            assert status == 0, f"{words}\n{out}{error}"
            printed.setdefault(words[1], []).append(out)
    return printed


@pytest.mark.hub
@pytest.mark.slow
def test_a_reader_gets_what_the_pages_promise(scenes, capsys):
    """One folder serves all pages, as each goes on from the tutorial's data and models."""
    printed = follow("docs/tutorial.md", capsys)
    assert "No faults. Warnings: 0." in printed["check"][0]
    assert float(printed["evaluate"][0].split()[-1]) > 0.6
    assert printed["predict"][0].split()[1] == NEW.ground
    assert printed["python"][0].split() == [NEW.ground, NEW.colour]
    best = re.findall(r"\S+\.jpg", printed["search"][0])[0]
    assert scenes[best].colour == "red" and best in printed["python"][1]
    assert len(Path("answers.csv").read_text().splitlines()) == 1 + 3 * len(scenes)
    assert Path("runs/vqa/report.png").is_file() and "wall" in Path("why.html").read_text()

    # The README's `fit` would download SigLIP, so the tutorial's run stands in for its folder.
    Path("runs/q").symlink_to("vqa")
    printed = follow("README.md", capsys)
    assert printed["python"][0].startswith(f"[{{'answer': '{NEW.ground}'")
    assert Path("words.png").read_bytes().startswith(b"\x89PNG")

    printed = follow("docs/transformers.md", capsys)
    trained, adapted, [attention] = (out.splitlines() for out in printed["python"])
    labels = json.loads(Path("runs/lora/config.json").read_text())["id2label"]
    assert float(trained[-1]) < np.log(len(labels))  # a new head's loss
    assert float(adapted[-1]) == pytest.approx(float(adapted[-2]), abs=1e-4)
    assert 0 < float(attention.split()[0]) < 1
    assert printed["predict"][0].split()[1] == NEW.ground

    with patch.dict(OBJECTIVES), patch.dict(TASKS), patch.dict(FUSIONS):
        printed = follow("docs/extending.md", capsys)
    _, accuracy, imported, extracted, _, answered = printed["python"]
    assert float(accuracy) > 0.8
    assert f"{len(scenes)} written, 0 left out" in imported
    assert f"{len(scenes)} extracted" in extracted and "'answer'" in answered
    assert "balanced_accuracy" in Path("runs/balanced/log.jsonl").read_text()
