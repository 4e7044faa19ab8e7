"""The self-check compares the fast paths with their references, on this GPU and this run's shapes.

The trials run in a child process, since a faulty kernel can crash or hang whatever launched it.
"""

import logging
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle

from uniter.files import read_json, write_json
from uniter.loading.self_check import VERDICTS, Verdicts, cached_verdicts, machine_facts, run_child
from uniter.train.engine.capture import signature_of
from uniter.train.self_check.job import JOB, Job, Trial

__all__ = ["Job", "Trial", "Verdicts", "self_check"]


logger = logging.getLogger(__name__)


def self_check(job: Job) -> Verdicts:
    """Return the verdict of each of the job's trials. Ranks with one kind of GPU share a check."""

    def check() -> Verdicts:
        paths = " and ".join(job.candidates)
        logger.info("Checking the %s on this GPU, once for these shapes", paths)
        return _run_trials(job)

    return cached_verdicts(_cache_key(job), check)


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
            ending = run_child(f"{__name__}.trials", folder)
            verdicts = read_json(folder / VERDICTS)
            if trial := job.next_trial(verdicts):
                verdicts[trial.name] = {"failure": ending, "is_final": False}
    return verdicts


def _cache_key(job: Job) -> object:
    """Return everything that a verdict depends on."""
    model, libraries = job.model, ["triton"] if "kernels" in job.candidates else []
    # A head of the user's own may have changed as well as our code.
    modules = {sys.modules.get(type(module).__module__) for module in model.modules()}
    sources = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
    return (
        *machine_facts(job.world.device, libraries, sources),
        [repr(model), model.config.task, model.config.attention_probs_dropout_prob],
        [parameter.requires_grad for parameter in model.parameters()],
        [job.world.precision, job.candidates, job.compile, job.activation_checkpointing],
        [job.capacity, *sorted({repr(signature_of(step.packs)) for step in job.steps})],
    )
