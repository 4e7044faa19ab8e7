"""Ranks end together. They agree on it over gloo, on the host, so that no GPU is waited for."""

import atexit
import os
import sys
import threading
import time
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from uniter.train.signals import (
    PROCESS,
    exit_before_training,
    exit_if_signalled_in_start_up,
    exit_now,
)

BEAT_SECONDS = 0.25
# Ranks wait while the first tokenises, validates or saves, which can outlast NCCL's ten minutes.
# A rank that has died is noticed at once in any case.
COLLECTIVE_TIMEOUT = timedelta(hours=3)


class Lifeline:
    """A thread that ends this rank when another has died, whatever the main thread waits for.

    NCCL would wait for the dead rank until its timeout, and a launcher's SIGTERM is only noted.
    """

    def __init__(self) -> None:
        self._beats: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._votes: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._vote = torch.zeros(1)
        self._counting: dist.Work | None = None
        self._is_leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lifeline", daemon=True)
        self._thread.start()
        PROCESS.has_joined = True

    def should_stop(self) -> bool:
        """Whether any rank had a signal at the call before. The count runs while ranks work."""
        if self._counting:
            self._counting.wait()
            self._counting = None
            if self._vote.item():
                return True
        self._vote.fill_(PROCESS.signal)
        self._counting = dist.all_reduce(self._vote, group=self._votes, async_op=True)
        return False

    def leave(self) -> None:
        self._is_leaving.set()
        self._thread.join()

    def _watch(self) -> None:
        while True:
            own = [self._is_leaving.wait(BEAT_SECONDS), PROCESS.signal, not PROCESS.is_starting]
            flags = torch.tensor(own, dtype=torch.int32)
            try:
                dist.all_reduce(flags, dist.ReduceOp.MAX, self._beats)
            except RuntimeError:
                exit_if_signalled_in_start_up()
                exit_now(1, f"rank {os.environ['RANK']}: Another rank has failed or been killed.")
            any_leaves, any_signalled, any_trains = flags.tolist()
            if any_leaves:
                return
            if any_signalled and not any_trains:
                time.sleep(BEAT_SECONDS)  # for every rank to hear this, and not that one has died
                exit_before_training()


@cache
def join_lifeline() -> Lifeline | None:
    """Once in a process, after it has joined the others. None for a rank that is alone."""
    lifeline = Lifeline() if dist.get_world_size() > 1 else None

    @atexit.register
    def leave() -> None:
        # After an uncaught error the others may be in a collective, and NCCL would wait for them.
        if lifeline and hasattr(sys, "last_value"):
            exit_now(1)
        if lifeline:
            lifeline.leave()
        if dist.is_initialized():
            dist.destroy_process_group()

    return lifeline
