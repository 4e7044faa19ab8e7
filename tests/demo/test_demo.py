import pytest

from uniter.cli.main import main
from uniter.demo import run_demo


@pytest.mark.hub
def test_a_short_demo_runs_through_and_its_config_works_from_anywhere(
    tmp_path, capsys, monkeypatch
):
    scores = run_demo(tmp_path / "demo", scene_count=60, steps=24)
    assert {"test/itm/accuracy", "test/mlm_wrong_image/loss", "vqa/accuracy"} <= scores.keys()
    assert scores["test/mlm/accuracy"] > 0.2
    assert "? -> " in capsys.readouterr().out
    assert run_demo(tmp_path / "demo", scene_count=60, steps=24) == scores

    monkeypatch.chdir(tmp_path)
    assert main(["pretrain", "demo/pretrain.yaml", "output=again", "steps=1"]) == 0
    assert (tmp_path / "again" / "model" / "model.safetensors").is_file()
