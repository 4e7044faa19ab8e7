import pytest

from uniter.bench import commands
from uniter.bench.calls import python_calls
from uniter.cli.main import COMMANDS
from uniter.errors import UniterError


def test_every_command_and_call_runs_on_the_small_input(tmp_path):
    timed = commands._time_commands(tmp_path / "small", commands.SMALL, commands._in_this_process)
    assert {name.partition(",")[0] for name in timed} >= COMMANDS.keys() - {"bench", "demo"}
    assert len((tmp_path / "small" / "answers.jsonl").read_text().splitlines()) == 20
    with commands._inside(tmp_path / "small"):
        for name, _, call in python_calls(commands.SMALL):
            assert call() is not None, name


def test_start_up_is_what_a_process_takes_beyond_its_work(monkeypatch):
    monkeypatch.setattr(commands, "COMMANDS", {"train": ("{steps} steps", "{steps}")})
    monkeypatch.setattr(commands, "write_inputs", lambda folder, size: folder.mkdir())
    monkeypatch.setattr(commands, "python_calls", lambda size: [("call", size.model, list)])
    monkeypatch.setattr(commands, "_in_this_process", lambda arguments: int(arguments[0]))
    monkeypatch.setattr(commands, "_python_seconds", lambda arguments: 7)
    train, call, importing = commands.bench_commands()["cases"].values()
    inputs = {"small input": "2 steps", "large input": "100 steps"}
    assert train == inputs | {"small": 2, "large": 100, "start-up": 5}
    assert call.keys() == train.keys() - {"start-up"}
    assert importing["start-up"] == 7


@pytest.mark.parametrize("run", [commands._in_this_process, commands._in_a_new_process])
def test_a_command_that_fails_gets_no_time(run):
    with pytest.raises(UniterError, match="Give --image FILE"):
        run(["predict", "model"])
