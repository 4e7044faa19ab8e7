"""The CPU time of every command and public Python call, on a small and a large input."""

import io
import os
import resource
import runpy
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch

from uniter.bench.calls import python_calls
from uniter.bench.command_inputs import Size, write_inputs
from uniter.bench.machine import describe
from uniter.errors import UniterError
from uniter.extract import Runtime

SMALL = Size(images=4, photos=1, steps=2, batch=1, model="tiny")
LARGE = Size(images=1000, photos=50, steps=100, batch=256, model="base")
LEAST_SECONDS = 0.2  # for which a Python call is repeated
NO_WORK = {"small input": "", "small": 0.0, "large input": "", "large": 0.0}

TRAIN = "run.yaml steps={steps}"
DATA = "data.examples=examples data.features=features"
SPLIT = "--examples examples --features features --split val"
VQA = "task.name=vqa task.min_answer_count=1"
DETECTOR = "--detector grid --weights ../resnet.safetensors"
OTHER = "--allow-other-detector --num-boxes 10"
PHOTO = f"--image photos/0.jpg --text '{{text}}' {DETECTOR} {OTHER}"

# Name -> its input, and its arguments. Later commands read what earlier ones write.
COMMANDS = {
    "--help": ("", "--help"),
    "import": ("{rows:,} rows", "import vqa rows.csv --out imported"),
    "extract": ("{photos} photos", f"extract photos --out extracted {DETECTOR}"),
    "check": ("{examples:,} examples", f"check {TRAIN} {DATA} {VQA} output=vqa"),
    "pretrain": (
        "{steps} steps",
        f"pretrain {TRAIN} {DATA.replace('data.', 'data.all.')} output=pretrained",
    ),
    "finetune": ("{steps} steps", f"finetune {TRAIN} {DATA} {VQA} output=vqa"),
    "finetune, contrastive": (
        "{steps} steps",
        f"finetune {TRAIN} {DATA} task.name=retrieval task.contrastive=true output=retrieval",
    ),
    "evaluate": ("{held_out:,} examples", f"evaluate vqa/model {SPLIT} --out scores"),
    "evaluate, pretrained": ("{held_out:,} examples", f"evaluate pretrained/model {SPLIT}"),
    "predict, one photo": ("{words} words", f"predict vqa/model {PHOTO}"),
    "predict, a table": (
        "{examples:,} rows",
        "predict vqa/model --table questions.csv --features features --out answers.jsonl",
    ),
    "search": ("{images:,} images", "search retrieval/model --images features --text '{text}'"),
    "explain": ("{words} words", f"explain vqa/model {PHOTO} --out a.png --out a.html"),
    "report": ("{steps} steps", "report pretrained vqa"),
    "compare": (
        "2 runs of {steps} steps",
        f"compare {TRAIN} {DATA} {VQA} output=both --fusions plain,gmu --seeds 1 --split val",
    ),
    "analyse": (
        "{recombined} examples",
        f"analyse both/gmu/0/model {SPLIT} --count {{recombined}}",
    ),
}


def bench_commands() -> dict[str, Any]:
    """A command's `small` and `large` are its work alone, with everything imported already.

    Its `start-up` is what a process of its own takes beyond that, on the small input. Commands
    use a GPU if there is one, and Python calls never do.
    """
    with TemporaryDirectory(prefix="uniter-bench-") as scratch, _one_thread():
        root = Path(scratch)
        _time_commands(root / "warm-up", SMALL, _in_this_process)
        whole = _time_commands(root / "processes", SMALL, _in_a_new_process)
        cases: dict[str, dict[str, Any]] = {}
        for label, size in {"small": SMALL, "large": LARGE}.items():
            found = _time_commands(root / label, size, _in_this_process)
            with _inside(root / label):
                found |= {name: (on, _repeated(call)) for name, on, call in python_calls(size)}
            for name, (on, seconds) in found.items():
                cases.setdefault(name, {}).update({f"{label} input": on, label: seconds})
        for name, (_, seconds) in whole.items():
            cases[name]["start-up"] = seconds - cases[name]["small"]
        cases["import uniter"] = NO_WORK | {"start-up": _python_seconds(["-c", "import uniter"])}
        return {"cases": cases} | describe(Runtime().device)


def _time_commands(
    folder: Path, size: Size, run: Callable[[list[str]], float]
) -> dict[str, tuple[str, float]]:
    write_inputs(folder, size)
    facts = asdict(size) | size.derived()
    with _inside(folder):
        return {
            name: (on.format(**facts), run(shlex.split(line.format(**facts))))
            for name, (on, line) in COMMANDS.items()
        }


def _in_this_process(arguments: list[str]) -> float:
    start, output = time.process_time(), io.StringIO()
    with mock.patch("sys.argv", ["", *arguments]), redirect_stdout(output), redirect_stderr(output):
        try:
            runpy.run_module("uniter", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise UniterError(f"{shlex.join(arguments)} failed:\n{output.getvalue()}") from end
    return time.process_time() - start


def _in_a_new_process(arguments: list[str]) -> float:
    return _python_seconds(["-m", "uniter", *arguments])


def _python_seconds(arguments: list[str]) -> float:
    used = partial(resource.getrusage, resource.RUSAGE_CHILDREN)
    before = used()
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise UniterError(f"{shlex.join(arguments)} failed:\n{process.stderr}")
    return used().ru_utime + used().ru_stime - before.ru_utime - before.ru_stime


def _repeated(call: Callable[[], Any]) -> float:
    call()
    start, count = time.process_time(), 0
    while not count or time.process_time() - start < LEAST_SECONDS:
        call()
        count += 1
    return (time.process_time() - start) / count


@contextmanager
def _inside(folder: Path) -> Iterator[None]:
    """With a cache of its own, so that the user's stays clean."""
    with chdir(folder), mock.patch.dict(os.environ, UNITER_CACHE=str(folder / "cache")):
        yield


@contextmanager
def _one_thread() -> Iterator[None]:
    """Threads that wait for each other would count as work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            yield
    finally:
        torch.set_num_threads(threads)
