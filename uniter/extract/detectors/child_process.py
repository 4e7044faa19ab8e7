"""detectron2 runs in a child process, which this module finds, starts and talks to."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from uniter.errors import UniterError
from uniter.extract.detectron2_child.messages import Message, receive, send

SETTING = "UNITER_DETECTRON2_PYTHON"
# Where docker/install.sh and `make detectron2` put the environment.
ENVIRONMENTS = (Path(sys.prefix) / "detectron2", Path(__file__).parents[3] / ".conda/detectron2")
REMEDY = (
    "Run `make detectron2` in uniter's checkout, "
    f"or set {SETTING} to a Python that has detectron2 (see docs/install.md)."
)
START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from detectron2_child import main; main(int(sys.argv[2]))"
)
# Or glibc returns each batch's activations to the system, and the next faults them in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def find_python() -> Path:
    """Return the interpreter that has detectron2."""
    if named := os.environ.get(SETTING):
        if program := shutil.which(Path(named).expanduser()):
            return Path(program).absolute()
        raise UniterError(
            f"{SETTING} is {named}, which is not a program. "
            "Set it to the bin/python of an environment that has detectron2."
        )
    for environment in ENVIRONMENTS:
        if (python := environment / "bin/python").exists():
            return python
    raise UniterError(f"This detector needs detectron2, which is not installed. {REMEDY}")


class ChildProcess:
    """A client that calls the methods of `detectron2_child.service.Service`, one at a time.

    A fork or a copy starts a child of its own, and so does the call after a death or a Ctrl-C.
    """

    def __init__(self, setup: tuple[Message, ...] = ()) -> None:
        self._setup = setup
        self._connection: _Connection | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._setup,)

    def call(self, method: str, tensors: Mapping[str, Tensor] = {}, **fields: Any) -> Message:
        with self._lock:
            # It is put back only after a whole exchange. A reply that was left unread would
            # pass for that of the next request.
            connection, self._connection = self._connection, None
            if connection is None or connection.parent != os.getpid():
                connection = _Connection(find_python())
                for request in self._setup:
                    _raise_on_error(connection.exchange(request))
            reply = connection.exchange(Message({"method": method, **fields}, tensors))
            self._connection = connection
        return _raise_on_error(reply)

    def set_up(self, method: str, tensors: Mapping[str, Tensor] = {}, **fields: Any) -> Message:
        """Call a method that any later child must be given too."""
        reply = self.call(method, tensors, **fields)
        self._setup += (Message({"method": method, **fields}, tensors),)
        return reply


class _Connection:
    """The connection to one running child, which ends when this object or this process does."""

    def __init__(self, python: Path) -> None:
        self.python, self.parent = python, os.getpid()
        self._socket, child_end = socket.socketpair()
        self._socket.settimeout(None)  # whatever default another library has set
        child_end.settimeout(None)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        with child_end:
            # -I keeps our packages and the current folder off its path. In a session of its own
            # it gets no Ctrl-C, which is for the parent to handle.
            self._process = subprocess.Popen(
                [python, "-I", "-c", START, Path(__file__).parents[1], str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[child_end.fileno()],
                env=KEEP_FREED_MEMORY | os.environ | threads,
                start_new_session=True,
            )
        self._close = weakref.finalize(
            self, _close, self.parent, self._process, self._socket, self._output
        )

    def exchange(self, request: Message) -> Message:
        try:
            send(self._socket, request)
            return receive(self._socket)
        except BaseException as error:
            death = self._cause_of_death() if isinstance(error, ConnectionError) else None
            self._close()
            if death:
                raise UniterError(f"detectron2's process ({self.python}) {death}") from None
            raise

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return (
                "was killed, most likely for lack of memory. "
                "Give a smaller --batch-size or --image-size, and run the command again."
            )
        if status and status < 0:
            return (
                f"ended on a signal ({signal.strsignal(-status)}). Run the command again, "
                "and if this recurs, install its environment afresh (see docs/install.md)."
            )
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        last_line = f" ({lines[-1]})" if lines else ""
        return f"ended with status {status}{last_line}. {REMEDY}"


def _close(parent: int, process: subprocess.Popen, connection: socket.socket, output: IO) -> None:
    connection.close()
    output.close()
    if os.getpid() == parent:
        process.kill()
        process.wait()


def _raise_on_error(reply: Message) -> Message:
    if "error" not in reply.fields:
        return reply
    kind, error = reply.fields["type"], " ".join(reply.fields["error"].split())
    if kind == "UnusableError":
        raise UniterError(error)
    raise UniterError(f"detectron2 failed with {kind}: {error}. Check its config and weights.")
