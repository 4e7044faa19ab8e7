"""Running the launch scripts, and reading what their ranks leave behind."""

import json
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.runs import assert_same_run

HERE = Path(__file__).parent
LAUNCH = HERE.parents[1] / "launch"
PATIENCE = 300  # seconds

AWKWARD = ["two words", "it's", '"quoted"', "$HOME", "`id`", "a;b", "", "*", "\\n", "a\nb", "é%s"]

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="starts two ranks on the CPU")


def executable(path, command):
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)
    return str(path)


def python_command(folder, name):
    """Return a command that runs a Python file of this folder."""
    return executable(folder / Path(name).stem, f'exec "{sys.executable}" -P "{HERE / name}" "$@"')


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.05)
    return result


def finish(process, status):
    """Return the output, whose end also shows that no rank is left holding it open."""
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, output
    return output


def reports(count, folder=Path()):
    """Return what each of `count` stand-in ranks was started with, once they are all running."""
    paths = [folder / f"{rank}.json" for rank in range(count)]
    wait_for(lambda: all(path.exists() for path in paths), f"{count} ranks")
    return [json.loads(path.read_text()) for path in paths]


def variable(name, ranks):
    return [rank["environment"].get(name) for rank in ranks]


def saved():
    """Return the stand-in ranks that got to the end of their save."""
    return sorted(int(path.stem) for path in Path().glob("*.saved"))


def assert_two_ranks_reproduce(output, unbroken):
    record = json.loads((output / "run.json").read_text())
    assert (record["engine"], record["world_size"]) == ("deepspeed", 2)
    assert_same_run(output, unbroken)
