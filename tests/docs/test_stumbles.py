"""The wrong turns that a first-time user takes, and what each is told."""

import pytest

from uniter.cli.main import main
from uniter.data.examples import ExampleTable, write_examples
from uniter.importers import FORMATS
from uniter.tasks.vqa import Vqa, VqaSettings


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("vqa", "Use vqa-base or vqa-large or vqa-tiny."),
        ("vqa-base", "Name a pretrained model with model.checkpoint=MODEL."),
        ("vqa-base model.checkpoint=./typo", "./typo does not exist. Check the path."),
    ],
)
def test_a_preset_that_cannot_start_names_the_way_on(
    arguments, remedy, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["finetune", *arguments.split()]) == 1
    assert remedy in capsys.readouterr().err


def test_an_import_without_validation_says_how_to_get_it(tmp_path, capsys):
    rows = "".join(f"{number}.jpg,What?,this\n" for number in range(50))
    (tmp_path / "mine.csv").write_text("image,question,answer\n" + rows)
    command = ["import", "vqa", str(tmp_path / "mine.csv"), f"--out={tmp_path / 'out'}"]
    assert main(command) == 0
    assert main(command + capsys.readouterr().err.partition("add ")[2].strip(".\n").split()) == 0
    out, error = capsys.readouterr()
    assert " val " in out and not error


@pytest.mark.parametrize(("rare", "warns"), [(20, True), (2, False)])
def test_a_vocabulary_that_misses_many_answers_is_pointed_out(rare, warns, tmp_path, caplog):
    answers = ["yes", "no"] * 9 + [f"thing{number}" for number in range(rare)]
    row = {"text": "What?", "images": ["a.jpg"], "split": "train"}
    rows = [row | {"id": str(i), "answers": [answer]} for i, answer in enumerate(answers)]
    write_examples(tmp_path, rows, FORMATS["vqa"].targets)
    table = ExampleTable(tmp_path)
    Vqa.new_head_fields(VqaSettings(name="vqa"), table, table.rows("train"))
    assert (f"never give the other {rare} answers" in caplog.text) == warns
