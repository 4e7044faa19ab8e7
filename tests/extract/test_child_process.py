"""The process in which detectron2 runs: how it is found, and how it ends."""

import ast
import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.launch.scripts import executable, wait_for
from uniter.cli.main import main
from uniter.errors import UniterError
from uniter.extract import BoxRule, detectron2_child
from uniter.extract.detectors import child_process
from uniter.extract.detectors.child_process import SETTING, find_python

# Its fork keeps the connection open, and ends when the test closes their standard input.
PARENT = """
import os, sys
sys.argv[0] = "uniter"  # which imports less
from uniter.extract.detectors.rcnn import Rcnn
rcnn = Rcnn({})
if os.fork():
    print("started", flush=True)
sys.stdin.read()
"""


def children(parent=None):
    running = psutil.Process(parent).children()
    return {child for child in running if child_process.START in child.cmdline()}


def features(detector, image):
    return detector([detector.resize(image)], BoxRule())[0].features


def test_the_child_imports_only_what_its_environments_have():
    imported = set()
    for file in Path(detectron2_child.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 11))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    packages = {name.partition(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names == {"detectron2", "safetensors", "torch"}


def test_the_setting_comes_before_an_installed_environment(monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    installed, named = (executable(tmp_path / name, "") for name in ("bin/python", "other"))
    monkeypatch.setattr(child_process, "ENVIRONMENTS", (tmp_path / "absent", tmp_path))
    monkeypatch.delenv(SETTING, raising=False)
    assert find_python() == Path(installed)
    monkeypatch.setenv(SETTING, named)
    assert find_python() == Path(named)


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        (None, "is not installed. Run `make detectron2`"),
        ("", "is not a program"),
        (f'exec {sys.executable} -S "$@"', "No module named 'safetensors'"),
        ("kill -KILL $$", "lack of memory"),
        ("kill -SEGV $$", "(Segmentation fault)"),
    ],
)
def test_a_missing_or_dying_child_is_explained(script, problem, photos, monkeypatch, capsys):
    python = photos.parent / "python"
    monkeypatch.setattr(child_process, "ENVIRONMENTS", ())
    monkeypatch.setenv(SETTING, "" if script is None else str(python))
    if script:
        executable(python, script)
    command = f"extract {photos} --out {photos.parent}/out --detector visual-genome --weights a.pth"
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert problem in line
    if "safetensors" in problem:  # Python may add a hint of its own before the remedy
        assert "). Run `make detectron2`" in line


@pytest.mark.detectron2
def test_a_copy_has_a_child_that_is_replaced_when_killed_and_ends_with_it(c4, picture):
    expected, others = features(c4, picture(0)), children()
    detector = copy.deepcopy(c4)
    assert np.array_equal(features(detector, picture(0)), expected)
    (first,) = children() - others

    first.kill()
    with pytest.raises(UniterError, match="was killed"):
        features(detector, picture(0))
    assert np.array_equal(features(detector, picture(0)), expected)

    (second,) = children() - others
    del detector
    assert not second.is_running()


@pytest.mark.detectron2
def test_an_interrupted_call_does_not_answer_the_next(c4, picture, monkeypatch):
    expected = features(c4, picture(0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(child_process, "receive", lambda _: signal.default_int_handler(2, None))
        features(c4, picture(1))
    assert np.array_equal(features(c4, picture(0)), expected)


@pytest.mark.detectron2
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_has_its_own_child_and_leaves_ours_alone(c4, picture):
    expected, ours = features(c4, picture(0)), children()
    if not (fork := os.fork()):
        try:
            os._exit(not (np.array_equal(features(c4, picture(0)), expected) and children()))
        finally:
            os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    assert np.array_equal(features(c4, picture(0)), expected)
    assert children() == ours


@pytest.mark.detectron2
def test_the_child_ends_when_its_parent_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as parent:
        assert parent.stdout.readline() == b"started\n"
        (child,) = children(parent.pid)
        parent.kill()

        def has_ended():
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_for(has_ended, "the child to end")
