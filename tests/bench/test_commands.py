import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from uniter.bench import commands
from uniter.cli.main import COMMANDS, main
from uniter.errors import UniterError


def test_every_command_and_call_runs_on_the_small_input():
    lines = [line for _, _, line in commands.command_lines(commands.SMALL)]
    untimed = {"bench", "demo"} if commands.HAS_ONNX else {"bench", "demo", "export"}
    assert {line.split()[0] for line in lines} >= set(COMMANDS) - untimed
    before = dict(os.environ), list(sys.argv), Path.cwd()
    with commands.workspace(commands.SMALL):
        for line in lines:
            commands.run_here(line)
        assert len(Path("answers.jsonl").read_text().splitlines()) == 20
        for name, _, call in commands.python_calls(commands.SMALL):
            assert call() is not None, name
    assert (os.environ, sys.argv, Path.cwd()) == before


def test_start_up_is_what_a_process_takes_beyond_its_work(monkeypatch, capsys):
    """Real imports run, on a clock that counts 1 for each imported row and 7 for each process."""
    lines, run, processes = commands.command_lines, subprocess.run, []

    def clock():
        tables = Path().glob("imported/*.parquet")
        return sum(pq.read_metadata(table).num_rows for table in tables) + 7 * len(processes)

    def counted_run(command, **options):
        processes.append(command)
        return run(command, **options)

    monkeypatch.setattr(commands, "_cpu_clock", clock)
    monkeypatch.setattr(subprocess, "run", counted_run)
    monkeypatch.setattr(commands, "command_lines", lambda size: list(lines(size))[:2])
    monkeypatch.setattr(commands, "python_calls", lambda size: [("call", size.model, list)])
    monkeypatch.setattr(commands, "IMPORTS", ["import uniter"])
    monkeypatch.setattr(commands, "LARGE", commands.SMALL._replace(images=12))
    assert main(["bench", "commands", "--json"]) == 0
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert list(cases) == ["--help", "import", "call", "import uniter"]
    inputs = {"small input": "400 rows", "large input": "1,200 rows"}
    assert cases["import"] == inputs | {"small": 400, "large": 1200, "start-up": 7}
    assert cases["import uniter"]["start-up"] == 7 and "start-up" not in cases["call"]


def test_the_clock_counts_what_a_child_has_used():
    spin = "-c 'import time\nwhile time.process_time() < 0.2: pass'"
    assert commands.cpu_seconds(commands.run_python, spin) > 0.15


@pytest.mark.parametrize(
    ("run", "start"), [(commands.run_here, ""), (commands.run_python, "-m uniter")]
)
def test_a_command_that_fails_gets_no_time(run, start):
    with pytest.raises(UniterError, match="Give --image FILE"):
        commands.cpu_seconds(run, f"{start} predict model")
