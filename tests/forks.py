"""Runs in real processes, forked from one that has done the imports, which take most of a start.

Ranks get the variables that a launcher would set, and so run DeepSpeed. No launcher watches them.
"""

import atexit
import multiprocessing
import os
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.runs import free_port
from uniter.cli.main import main
from uniter.train import loop

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="forks ranks that run on the CPU")

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "pandas",  # pyarrow loads it at its first use
        "peft",
        "uniter.train.pretrain",
        "uniter.train.finetune",
        "uniter.train.engine.zero",
        "deepspeed.runtime.zero.muon.muon_optimizer",  # loaded late, and with it all of Inductor
        "tests.preload",
    ]
)
PATIENCE = 200  # seconds, after which a process counts as hung


class Ended(NamedTuple):
    """For each rank."""

    statuses: list[int]
    messages: list[str]


def fork(program, ranks=1, prepare=None):
    """Call `prepare(rank)`, then `program()` for the exit status. Both must be picklable."""
    launched = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    launched |= {"WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, _killed_afterwards() as processes:
        logs = [Path(folder, str(rank)) for rank in range(ranks)]
        for rank, log in enumerate(logs):
            own = launched | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            log.touch()
            process = CONTEXT.Process(
                target=_run, args=(program, os.environ | own, log, prepare, rank)
            )
            process.start()
            processes.append(process)
        for process in processes:
            process.join(PATIENCE)
        return Ended([each.exitcode for each in processes], [log.read_text() for log in logs])


def fork_run(command, config, output, *overrides, ranks=1, prepare=None):
    """`uniter COMMAND`."""
    arguments = [command, str(config), f"output={output}", *overrides]
    return fork(partial(main, arguments), ranks, prepare)


def finish(command, config, output, *overrides, ranks=1, prepare=None):
    ended = fork_run(command, config, output, *overrides, ranks=ranks, prepare=prepare)
    assert ended.statuses == [0] * ranks, "\n".join(ended.messages)
    return output


def before_each_step(action, patch=setattr):
    """Has the loop call `action(number)`."""
    schedule = loop.schedule

    def scheduled(config, number, stages):
        action(number)
        return schedule(config, number, stages)

    patch(loop, "schedule", scheduled)


@contextmanager
def _killed_afterwards():
    processes = []
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def _run(program, environment, log, prepare, rank):
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    atexit._clear()
    if prepare:
        prepare(rank)
    status = program()
    atexit._run_exitfuncs()  # as a program would, and a forked process does not
    sys.exit(status)
