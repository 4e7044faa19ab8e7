"""Every way to start a command tunes the process, and the library never does."""

import json
import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest

from uniter.bench import commands, scale
from uniter.cli.main import main

ROOT = Path(__file__).parents[2]
TUNED = {"gc": True, "malloc": True}
# Left alone, glibc maps a block this large, far above the heap.
REPORT = """
import ctypes, gc, json, os, pathlib
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
settings = {"gc": gc.get_threshold()[2] == 200, "malloc": libc.malloc(2**30) < libc.sbrk(0)}
pathlib.Path("settings.json").write_text(json.dumps(settings))
os._exit(0)
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Return what reads the report of a process on a CPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    return lambda: json.loads((tmp_path / "settings.json").read_text())


@pytest.fixture
def at_torch(settings, tmp_path, monkeypatch):
    """Have each new process report and end where it would import torch."""
    (tmp_path / "torch.py").write_text(REPORT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    return settings


@pytest.mark.parametrize(
    "entry",
    [
        [Path(sys.executable).with_name("uniter"), "pretrain", "flickr8k"],
        ["-m", "uniter", "pretrain", "flickr8k"],
        [ROOT / "pretrain" / "run.py", "--local_rank=0", "flickr8k"],
        [ROOT / "finetune" / "run.py", "--local_rank=0", "flickr8k"],
    ],
)
def test_every_entry_tunes_its_process(at_torch, entry):
    subprocess.run([sys.executable, *entry], check=True)
    assert at_torch() == TUNED


def test_the_children_of_bench_commands_are_tuned(at_torch):
    commands.run_python("-m uniter pretrain flickr8k")
    assert at_torch() == TUNED


def test_the_children_of_bench_scale_are_tuned(at_torch, monkeypatch):
    monkeypatch.setattr(scale, "generate_corpus", lambda folder, fraction: [])
    with pytest.raises(BrokenProcessPool):
        main(["bench", "scale"])
    assert at_torch() == TUNED


@pytest.mark.parametrize(("visible", "keeps_memory"), [("0", False), ("", True)])
def test_malloc_is_left_alone_beside_a_visible_gpu(
    at_torch, tmp_path, monkeypatch, visible, keeps_memory
):
    (tmp_path / "nvidia-smi").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    commands.run_python("-m uniter pretrain flickr8k")
    assert at_torch() == {"gc": True, "malloc": keeps_memory}


def test_the_library_trains_and_tunes_nothing(settings, small_config, tmp_path):
    program = f"""
from uniter import Predictor
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.pretrain import pretrain
config = load_config(PretrainConfig, {str(small_config)!r}, ["steps=1", "output=run"])
Predictor.from_pretrained(pretrain(config))
"""
    (tmp_path / "program.py").write_text(program + REPORT)
    subprocess.run([sys.executable, "program.py"], check=True)
    assert settings() == {"gc": False, "malloc": False}
