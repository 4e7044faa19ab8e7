"""Handlers for SIGTERM and SIGUSR1, with which a scheduler asks a run to save and exit.

This module must not import torch: the command line listens for signals while it loads that.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from uniter.errors import Stopped

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
JOIN_SECONDS = 10  # after a signal, for ranks to find each other and so exit together


@dataclass
class _Process:
    """What this process's signal handlers and threads need to know of each other."""

    signal: int = 0  # the one that came and has not been obeyed, if any
    is_starting: bool = False  # a command has yet to take a step, so it has nothing to save
    has_joined: bool = False  # the ranks have found each other, so they can exit together


PROCESS = _Process()


def is_one_of_several_ranks() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


@contextmanager
def from_the_start() -> Iterator[None]:
    """Let a signal end a training command at once, until it enters `while_training`."""
    PROCESS.is_starting = True
    if is_one_of_several_ranks():
        # Ignored afterwards: once one rank has exited, a launcher signals the slower ones.
        with _handling(_note, afterwards=signal.SIG_IGN):
            _listen_in_a_thread()
            yield
        return
    try:
        with _handling(_exit_if_starting):
            yield
    finally:
        PROCESS.signal, PROCESS.is_starting = 0, False


@contextmanager
def while_training() -> Iterator[None]:
    """Note signals for the loop to obey, and pass one that came too late on to the caller."""
    PROCESS.is_starting = False
    try:
        with _handling(_note):
            yield
    except BaseException:
        PROCESS.signal = 0
        raise
    late, PROCESS.signal = PROCESS.signal, 0
    if late:
        signal.raise_signal(late)


def exit_now(status: int, message: str = "") -> NoReturn:
    """End the process from any thread, with no clean-up that could wait for other ranks."""
    try:
        if message:
            print(f"uniter: {message}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def exit_before_training() -> NoReturn:
    exit_now(Stopped.STATUS, "Stopped by a signal before the first step.")


def exit_if_signalled_in_start_up() -> None:
    if PROCESS.signal and PROCESS.is_starting:
        exit_before_training()


@contextmanager
def _handling(handler: Callable[[int, Any], None], afterwards: Any = None) -> Iterator[None]:
    # Python lets only the main thread handle signals.
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, afterwards or previous or signal.SIG_DFL)


def _note(number: int, _: Any) -> None:
    PROCESS.signal = number


def _exit_if_starting(number: int, _: Any) -> None:
    PROCESS.signal = number
    exit_if_signalled_in_start_up()


def _listen_in_a_thread() -> None:
    """Hear signals even while torch blocks the main thread, waiting for a missing rank."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def listen() -> None:
        while (number := os.read(reader, 1)[0]) not in SIGNALS:
            pass
        PROCESS.signal = number
        time.sleep(JOIN_SECONDS)
        if not PROCESS.has_joined:
            exit_if_signalled_in_start_up()

    threading.Thread(target=listen, name="signals", daemon=True).start()
