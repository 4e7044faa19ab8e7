"""The self-check compares the fast paths with their references, on this GPU and this run's shapes.

The trials run in a child process, since a faulty kernel can crash or hang whatever launched it.
"""

import importlib.metadata
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle
import torch

from uniter.data.cache import cached_file
from uniter.files import read_json, sha256, write_json
from uniter.train.engine.capture import signature_of
from uniter.train.self_check.job import JOB, VERDICTS, Job, Trial, Verdicts

__all__ = ["Job", "Trial", "Verdicts", "self_check"]


logger = logging.getLogger(__name__)

TRIAL_SECONDS = 300  # after which a trial counts as hung. It includes compiling.
# A crash or a hang may be another program's doing, so it is remembered only for the other ranks.
CRASH_SECONDS = 600
PACKAGE = Path(__file__).parents[2]


def self_check(job: Job) -> Verdicts:
    """Return the verdict of each of the job's trials. Ranks with one kind of GPU share a check."""

    def write(path: Path) -> None:
        paths = " and ".join(job.candidates)
        logger.info("Checking the %s on this GPU, once for these shapes", paths)
        write_json(path, _run_trials(job))

    key, attempt = _cache_key(job), 0
    while True:
        path = cached_file("self-checks", (key, attempt), VERDICTS, write)
        verdicts = read_json(path)
        is_final = all(verdict.get("is_final", True) for verdict in verdicts.values())
        if is_final or time.time() - path.stat().st_mtime < CRASH_SECONDS:
            return verdicts
        attempt += 1


def _run_trials(job: Job) -> Verdicts:
    """Run the trials in a child. If it dies, its trial fails and a new child runs the rest."""
    verdicts: Verdicts = {}
    with TemporaryDirectory(prefix="uniter-self-check-") as scratch:
        folder = Path(scratch)
        try:
            with (folder / JOB).open("wb") as file:
                # Unlike pickle, this takes a head whose class is in the user's own script.
                cloudpickle.dump(job, file)
        except Exception as error:  # a model can hold anything
            failure = f"the model could not be copied to another process ({error})"
            return {t.name: {"failure": failure, "is_final": False} for t in job.trials({})}
        while job.next_trial(verdicts):
            write_json(folder / VERDICTS, verdicts)
            ending = _run_child(folder)
            verdicts = read_json(folder / VERDICTS)
            if trial := job.next_trial(verdicts):
                verdicts[trial.name] = {"failure": ending, "is_final": False}
    return verdicts


def _run_child(folder: Path) -> str:
    """Run one child, and return how it ended."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    child = subprocess.run(
        [sys.executable, "-P", "-m", f"{__name__}.trials", folder, str(TRIAL_SECONDS)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode == -signal.SIGALRM:
        return f"the trial hung for {TRIAL_SECONDS} s"
    if child.returncode < 0:
        return f"the trial crashed ({signal.strsignal(-child.returncode)})"
    *_, last_line = ["no message", *child.stderr.strip().splitlines()]
    return f"the trial crashed ({last_line})"


def _cache_key(job: Job) -> object:
    """Return everything that a verdict depends on."""
    model, device = job.model, job.world.device
    driver = Path("/proc/driver/nvidia/version")
    libraries = ["torch", "transformers", *(["triton"] if "kernels" in job.candidates else [])]
    # A head of the user's own may have changed as well as our code.
    modules = {sys.modules.get(type(module).__module__) for module in model.modules()}
    sources = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
    return (
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        driver.read_text() if driver.exists() else None,
        [torch.version.cuda, *map(importlib.metadata.version, libraries)],
        sorted(sha256(file) for file in {*PACKAGE.rglob("*.py"), *sources} if file.is_file()),
        [repr(model), model.config.task, model.config.attention_probs_dropout_prob],
        [parameter.requires_grad for parameter in model.parameters()],
        [job.world.precision, job.candidates, job.compile, job.activation_checkpointing],
        [job.capacity, *sorted({repr(signature_of(step.packs)) for step in job.steps})],
    )
