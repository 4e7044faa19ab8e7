from uniter.cli.main import main
from uniter.files import read_json


def test_a_table_of_fusions_over_seeds(problems, tmp_path, capsys):
    settings = [
        f"output={tmp_path}",
        "steps=40",
        "data.features=[]",
        "fusion={name: gmu, width: 8}",
    ]
    command = ["compare", str(problems.config("classification")), *settings]
    command += ["--fusions=single,gmu", "--seeds=2"]
    assert main(command) == 0
    results = read_json(tmp_path / "comparison-test.json")
    assert list(results) == ["noise alone", "sound alone", "gmu"]
    noise, sound = (results[name]["accuracy"] for name in ("noise alone", "sound alone"))
    assert max(noise) < 0.5 < min(sound) and len(set(noise)) == 2
    table = capsys.readouterr().out.splitlines()[-5:]
    assert f"| noise alone | {sum(noise) / 2:.3f} ± " in table[2]

    assert main(command) == 0
    assert capsys.readouterr().out.splitlines() == table
