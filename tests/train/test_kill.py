"""`kill -9` at any moment, and the same command again, ends in the weights of an unbroken run.

UNITER_KILLS sets the kills in each case, and UNITER_KILL_SEED their moments.
"""

import os
import random
import shutil
import signal
import sys
import threading
from functools import partial
from itertools import count
from typing import NamedTuple

import pytest

from tests.forks import before_each_step, finish, fork_run, on_cpu
from tests.runs import assert_same_run, finetune
from uniter.files import read_json

pytestmark = [pytest.mark.slow, on_cpu]

KILLS = int(os.environ.get("UNITER_KILLS", "3"))
SEED = int(os.environ.get("UNITER_KILL_SEED", "0"))
SAVE_EVERY = 3
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


class Kill(NamedTuple):
    """A kill of one rank, `seconds` after `step` begins, or at the nth file operation of a save.

    Step 0 begins with the command. The kill is never later than the start of the next step.
    """

    rank: int
    step: int
    seconds: float = 0
    operation: int = 0

    def __call__(self, rank):
        if rank != self.rank:
            return
        timer, operations, saving = threading.Timer(self.seconds, die), count(1), []

        def at_step(number):
            if timer.is_alive():
                timer.join()
            elif number == self.step and self.operation:
                saving.append(True)
            elif number == self.step:
                timer.start()

        def at_event(event, arguments):
            is_save = saving and event in FILE_EVENTS and "/checkpoints/." in str(arguments[0])
            if is_save and next(operations) == self.operation:
                die()

        before_each_step(at_step)
        sys.addaudithook(at_event)
        if self.step == 0:
            timer.start()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kills(rng, ranks):
    """Yield a kill before or in each save, so that the run cannot finish before the last."""
    for number in range(KILLS):
        save, rank = (number + 1) * SAVE_EVERY, rng.randrange(ranks)
        if number % 3 == 1:
            yield Kill(0, save, operation=rng.randint(3, 15))
        elif number % 6 == 5:
            # Not while ranks are finding each other: only a launcher could end the others then.
            yield Kill(rank, 0 if ranks == 1 else save, rng.uniform(0, 0.2))
        else:
            yield Kill(rank, save - rng.randrange(SAVE_EVERY), rng.uniform(0, 0.02))


def contents(output):
    paths = (path.relative_to(output) for path in output.rglob("*"))
    return sorted(str(path) for path in paths if path.parts[0] != "tensorboard")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_kills_at_random_moments(small_config, problems, tmp_path, command, ranks):
    config = small_config if command == "pretrain" else problems.config("vqa")
    settings = [f"steps={(KILLS + 1) * SAVE_EVERY}", f"save_every={SAVE_EVERY}", "log_every=1"]
    settings += ["validate_every=2", "model.dropout=0.1", "precision=bf16"]
    unbroken = finish(command, config, tmp_path / "unbroken", *settings, ranks=ranks)

    output = tmp_path / "killed"
    for kill in kills(random.Random(f"{SEED} {command} {ranks}"), ranks):
        ended = fork_run(command, config, output, *settings, ranks=ranks, prepare=kill)
        expected = [-signal.SIGKILL if rank == kill.rank else 1 for rank in range(ranks)]
        assert ended.statuses == expected, (kill, ended.messages)
        unfinished = list(output.glob("checkpoints/.*.partial"))
        assert len(unfinished) == 1 if kill.operation else len(unfinished) <= 1

    finish(command, config, output, *settings, ranks=ranks)
    assert read_json(output / "run.json")["world_size"] == ranks
    assert_same_run(output, unbroken, tolerance=0)
    assert contents(output) == contents(unbroken)


def copy_at_each_change(output, copies, last_step, rank):
    """Copy the output at each change from the last step on, as a kill then would leave it."""
    numbers, state = count(), {"watching": False, "last": None}

    def at_event(event, arguments):
        if not state["watching"] or event not in ("os.rename", "os.remove", "os.rmdir"):
            return
        # Of the removals of a folder's files, the first will do.
        if (event, state["last"]) != ("os.remove", "os.remove"):
            shutil.copytree(output, copies / str(next(numbers)))
        state["last"] = event

    before_each_step(lambda number: state.update(watching=number == last_step))
    sys.addaudithook(at_event)


def test_a_kill_at_each_moment_of_dropping_and_publishing(problems, tmp_path):
    config, output, copies = problems.config("regression"), tmp_path / "run", tmp_path / "copies"
    settings = ["steps=6", "save_every=2", "validate_every=2", "log_every=1", "model.dropout=0.1"]
    watch = partial(copy_at_each_change, output, copies, 6)
    finish("finetune", config, output, *settings, prepare=watch)

    seen = {name for copy in copies.iterdir() for name in contents(copy)}
    assert {"best/.4.old.partial", "checkpoints/.2.old.partial", "model"} <= seen
    for copy in sorted(copies.iterdir()):
        assert finetune(config, copy, *settings) == 0
        assert_same_run(copy, output, tolerance=1e-6)  # this process may have more threads
        assert contents(copy) == contents(output), copy.name
