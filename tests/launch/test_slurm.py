"""slurm.sh under a real Slurm."""

import shutil
import time
from pathlib import Path

import pytest

from tests.launch.scripts import (
    AWKWARD,
    assert_two_ranks_reproduce,
    on_the_cpu,
    python_command,
    reports,
    saved,
    variable,
    wait_for,
)
from tests.launch.slurm import PROGRAMS, Slurm


@pytest.fixture(scope="module")
def slurm(machines, tmp_path_factory):
    if not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    return Slurm(machines, tmp_path_factory.mktemp("slurm"))


@pytest.fixture(autouse=True)
def empty_queue(slurm):
    yield
    slurm.run("scancel", "--me")


@pytest.mark.slow
def test_ranks_and_arguments(slurm, stand_in):
    job = slurm.submit("finish", *AWKWARD, nodes=2, ranks_per_node=2)
    assert slurm.end_of(job) == "COMPLETED", slurm.output(job)
    ranks = reports(4)
    assert [rank["arguments"] for rank in ranks] == [["finish", *AWKWARD]] * 4
    assert [rank["host"] for rank in ranks] == ["left", "left", "right", "right"]
    assert variable("LOCAL_RANK", ranks) == ["0", "1", "0", "1"]
    assert variable("WORLD_SIZE", ranks) == ["4"] * 4
    assert variable("MASTER_ADDR", ranks) == ["left"] * 4


@pytest.mark.slow
def test_an_error_is_not_requeued(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = slurm.submit("pretrain", nodes=1, ranks_per_node=2)
    assert slurm.end_of(job) == "FAILED"
    assert "required: CONFIG" in slurm.output(job)


@pytest.mark.slow
def test_requeues_run_out(slurm, stand_in, monkeypatch):
    monkeypatch.setenv("MAX_REQUEUES", "0")
    job = slurm.submit("train", nodes=1, ranks_per_node=1)
    reports(1)
    slurm.run("scancel", "--signal=USR1", job)
    assert slurm.end_of(job) == "FAILED"
    assert "Submit it again" in slurm.output(job)


@pytest.mark.slow
def test_a_cancelled_job_saves_and_is_not_requeued(slurm, stand_in):
    job = slurm.submit("train", nodes=1, ranks_per_node=2)
    reports(2)
    slurm.run("scancel", job)
    assert slurm.end_of(job) == "CANCELLED"
    assert saved() == [0, 1], slurm.output(job)


@pytest.mark.slow
def test_a_preempted_job_saves_and_is_requeued(slurm, stand_in):
    job = slurm.submit("train", nodes=2, ranks_per_node=2)
    reports(4)
    slurm.run("sbatch", "--partition=urgent", "--wrap=true")
    assert slurm.end_of(job) == "PENDING"
    assert saved() == [0, 1, 2, 3], slurm.output(job)


@on_the_cpu
@pytest.mark.slow
def test_a_warned_job_requeues_resumes_and_finishes(
    slurm, small_config, unbroken, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHON", python_command(tmp_path, "paused.py"))
    command = ["pretrain", small_config, "output=run", "save_every=0"]
    job = slurm.submit(*command, nodes=2, ranks_per_node=1)
    wait_for(lambda: len(list(Path().glob("*.paused"))) == 2, "the first steps")
    slurm.run("scancel", "--signal=USR1", job)
    assert slurm.end_of(job) == "PENDING", slurm.output(job)
    (checkpoint,) = Path("run/checkpoints").iterdir()

    # Slurm holds a requeued job for two minutes, and refuses one that is back within the second.
    time.sleep(2)
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert slurm.end_of(job, restarts=1) == "COMPLETED", slurm.output(job)
    assert f"Resuming from {checkpoint.resolve()}" in slurm.output(job)
    assert_two_ranks_reproduce(Path("run"), unbroken)
