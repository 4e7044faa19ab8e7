"""Arguments, signals and exit statuses, through node.sh and hostfile.sh, with stand-in ranks."""

import os
import signal
from pathlib import Path

import pytest

from tests.launch.scripts import AWKWARD, LAUNCH, finish, python_command, reports, saved, variable

pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.fixture
def hostfile(tmp_path, monkeypatch):
    monkeypatch.setenv("SSH", python_command(tmp_path, "remote_shell.py"))

    def hostfile(text="me@one slots=2\ntwo slots=1\n"):
        (tmp_path / "hosts").write_text(text)
        return LAUNCH / "hostfile.sh", "hosts"

    return hostfile


@pytest.fixture(params=["node", "hostfile"])
def three_ranks(request, hostfile):
    return (LAUNCH / "node.sh", 3) if request.param == "node" else hostfile()


def test_arguments_arrive_as_typed(start, three_ranks):
    finish(start(*three_ranks, "finish", *AWKWARD), 0)
    assert [rank["arguments"] for rank in reports(3)] == [["finish", *AWKWARD]] * 3


@pytest.mark.parametrize(
    ("name", "send"),
    [("SIGUSR1", os.kill), ("SIGTERM", os.killpg), ("SIGINT", os.killpg), ("SIGHUP", os.killpg)],
    ids=["warning", "shutdown", "ctrl-c", "hang-up"],
)
def test_a_signal_lets_every_rank_save(start, three_ranks, name, send):
    run = start(*three_ranks, "train")
    reports(3)
    send(run.pid, signal.Signals[name])
    finish(run, 75)
    assert saved() == [0, 1, 2]


def test_a_second_ctrl_c_ends_ranks_that_hang(start, three_ranks):
    run = start(*three_ranks, "hang")
    reports(3)
    os.killpg(run.pid, signal.SIGINT)
    assert "second Ctrl-C" in run.stdout.readline()
    os.killpg(run.pid, signal.SIGINT)
    finish(run, 128 + signal.SIGKILL)


def test_an_error_ends_the_ranks_that_wait_for_it(start, three_ranks):
    assert "it went wrong" in finish(start(*three_ranks, "fail"), 1)


def test_one_node_ignores_the_world_of_its_container(start, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("MASTER_ADDR", "elsewhere")
    finish(start(LAUNCH / "node.sh", 2, "finish"), 0)
    ranks = reports(2)
    assert variable("LOCAL_RANK", ranks) == ["0", "1"]
    assert variable("WORLD_SIZE", ranks) == ["2", "2"]
    assert variable("MASTER_ADDR", ranks) == ["127.0.0.1"] * 2


@pytest.mark.parametrize("arguments", [[], ["2"], ["0", "finish"], ["pretrain", "run.yaml"]])
def test_one_node_needs_ranks_and_a_command(start, arguments):
    assert "usage:" in finish(start(LAUNCH / "node.sh", *arguments), 1)


def test_machines_of_different_sizes(start, hostfile):
    untidy = "\ufeff# ours\r\n\r\nme@one\tslots=1 # old\r\n  two  SLOTS=2"
    finish(start(*hostfile(untidy), "finish"), 0)
    ranks = reports(3)
    assert variable("REMOTE_HOST", ranks) == ["me@one", "two", "two"]
    assert variable("LOCAL_RANK", ranks) == ["0", "0", "1"]
    assert variable("LOCAL_SIZE", ranks) == ["1", "2", "2"]
    assert variable("WORLD_SIZE", ranks) == ["3"] * 3
    assert variable("MASTER_ADDR", ranks) == ["one"] * 3
    assert len(set(variable("MASTER_PORT", ranks))) == 1


def test_the_folder_and_chosen_variables_travel(start, hostfile, monkeypatch):
    script, _ = hostfile()
    text = " ".join(AWKWARD)
    Path(text).mkdir()
    monkeypatch.chdir(text)
    for name in ("NCCL_DEBUG", "MINE", "PRIVATE"):
        monkeypatch.setenv(name, text)
    monkeypatch.setenv("EXPORT", "OTHER MINE")
    finish(start(script, "../hosts", "finish"), 0)
    sent = reports(3)[2]["environment"]
    assert (sent["NCCL_DEBUG"], sent["MINE"], sent.get("PRIVATE")) == (text, text, None)


def test_ranks_save_when_the_connections_are_lost(start, hostfile):
    run = start(*hostfile(), "train")
    reports(3)
    os.killpg(run.pid, signal.SIGKILL)
    finish(run, -signal.SIGKILL)
    assert saved() == [0, 1, 2]


def test_a_machine_out_of_reach_ends_the_others(start, hostfile):
    run = start(*hostfile("one slots=1\ndown slots=1\n"), "hang")
    assert "no route to down" in finish(run, 255)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none\n", "hosts names no machine"),
        ("one slots=1\ntwo\n", "Line 2 of hosts must be like"),
        ("one slots=0\n", "Line 1 of hosts must be like"),
        ("-v slots=1\n", "Line 1 of hosts must be like"),
        ("one slots=1\n\none slots=2\n", "Line 3 of hosts repeats one"),
    ],
)
def test_a_bad_hostfile_starts_nothing(start, hostfile, text, message):
    assert message in finish(start(*hostfile(text), "finish"), 1)
    assert not list(Path().glob("*.json"))
