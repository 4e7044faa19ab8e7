import json

import pytest

from uniter.bench import fusion
from uniter.cli.main import main


@pytest.fixture(autouse=True)
def small_cases(monkeypatch):
    small = [c._replace(input_dims=[3] * len(c.input_dims), batch=2) for c in fusion.CASES]
    monkeypatch.setattr(fusion, "CASES", small)
    monkeypatch.setattr(fusion, "STEPS", 2)


def test_json_has_both_times_for_every_case(capsys):
    assert main(["bench", "fusion", "--repeats", "1", "--json"]) == 0
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert [case["fusion"] for case in cases] == [case.fusion for case in fusion.CASES]
    assert all(set(case["milliseconds"]) == {"uniter", "direct"} for case in cases)


def test_the_table_has_a_row_for_every_case(capsys):
    assert main(["bench", "fusion", "--repeats", "1"]) == 0
    assert capsys.readouterr().out.count(" -> ") == len(fusion.CASES)
