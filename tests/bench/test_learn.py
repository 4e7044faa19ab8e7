import json

import pytest
from PIL import Image

from uniter.bench import learn
from uniter.cli.main import main


@pytest.mark.hub
def test_both_recipes_train_on_generated_scenes_and_a_repeat_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(learn, "SCENES", 40)
    monkeypatch.setattr(learn, "POINTS", 1)
    plot = tmp_path / "learn.png"
    command = ["bench", "learn", "--json", "--steps=4", f"--out={tmp_path}", f"--plot={plot}"]

    def run():
        assert main([*command, "examples_per_step=4"]) == 0
        return json.loads(capsys.readouterr().out)

    result = run()
    assert result["seconds"].keys() == result["scores"].keys() == {"paper", "default"}
    assert result["scores"]["paper"].keys() == {"mlm", "itm", "recall"}
    assert result["scores"]["paper"] != result["scores"]["default"]
    paper, default = (
        json.loads((tmp_path / f"{name}-0" / "run.json").read_text())["recipe"]
        for name in ("paper", "default")
    )
    assert (paper["steps"], paper["masking.words"], paper["data.captions.mix.itm"]) == (4, 0.15, 2)
    assert (default["steps"], default["masking.words"]) == (2, 0.3)
    assert Image.open(plot).width > 500
    assert run() == result
