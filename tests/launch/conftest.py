import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.launch.machines import connected_machines
from tests.launch.remote_shell import hear_signals
from tests.launch.scripts import python_command
from tests.runs import pretrain


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Make the scripts start stand_in.py, in `tmp_path`, where they would start uniter."""
    monkeypatch.setenv("PYTHON", python_command(tmp_path, "stand_in.py"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start():
    """Start a command in a process group of its own, and end what is left after the test."""
    with ExitStack() as stack:

        def end(process):
            # torchrun and the remote shell give their children groups of their own.
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                os.killpg(process.pid, signal.SIGKILL)

        def start(*command):
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
                preexec_fn=hear_signals,
            )
            stack.callback(end, stack.enter_context(process))
            return process

        yield start


@pytest.fixture(scope="session")
def unbroken(small_config, tmp_path_factory):
    """Return the run of one process, which every way of launching must reproduce."""
    output = tmp_path_factory.mktemp("unbroken")
    assert pretrain(small_config, output) == 0
    return output


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs iproute2 and util-linux")
    probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True)
    if probe.returncode:
        pytest.skip("needs root, to make network namespaces")
    with connected_machines(tmp_path_factory.mktemp("machines")) as pair:
        yield pair
