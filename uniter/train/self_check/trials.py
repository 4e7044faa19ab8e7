"""The self-check's child process, in which the run's model takes a few steps for each trial.

Its arguments are the job's folder and the seconds that each trial may last.
"""

import copy
import gc
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path
from statistics import median

import torch

from uniter.batch import to_device
from uniter.data.packing import Step
from uniter.files import read_json, write_json
from uniter.loading.self_check import VERDICTS, MismatchError, relative_error
from uniter.model.encoder import encoder_of
from uniter.ops.devices import clock
from uniter.train.engine import Engine, build_engine
from uniter.train.engine.flat import Tensors
from uniter.train.self_check.job import JOB, Job, Trial
from uniter.train.self_check.kernels import check_kernels

# A replay draws the same dropout masks, and differs only in the order of atomic additions.
REPLAY_TOLERANCE = 0.03
SAMPLING_STRIDE = 61  # through the gradient, of which several whole copies would take too much
FP16_LOSS_SCALE = 256.0
TIMED_PASSES = 3


def run_trial(job: Job, trial: Trial) -> float:
    """Return the seconds that a step takes, or raise `MismatchError`."""
    world, steps = job.world, to_device(job.steps, job.world.device)
    if trial.kernels and not trial.graphs:
        check_kernels(job.model.config, job.capacity, world.device, world.dtype)
    engine = build_engine(world, copy.deepcopy(job.model), job.optimizer)
    encoder_of(engine.model).gradient_checkpointing = job.activation_checkpointing
    trial._replace(graphs=False).apply(engine)
    expected = _results(engine, steps)
    if trial.graphs:
        engine.use_graphs()
        _results(engine, steps)  # the first step of each signature is only a warm-up
        _check_replays(_results(engine, steps), expected)

    seconds = []
    for _ in range(TIMED_PASSES):
        start = clock(world.device)
        for step in steps:
            engine.step(step, learning_rate=0.0)
        seconds.append((clock(world.device) - start) / len(steps))
    return median(seconds)


def _results(engine: Engine, steps: list[Step]) -> list[Tensors]:
    """Return the losses and gradients of each step in each stage, and change no weight."""
    results = []
    for stage in range(engine.model.stages):
        for number, step in enumerate(steps):
            torch.manual_seed(number)
            if engine.loss_scale.enabled:
                engine.loss_scale.value.fill_(FP16_LOSS_SCALE)
            report = engine.step(step, 0.0, stage)
            masters = [p for group in engine.optimizer.param_groups for p in group["params"]]
            gradient = torch.cat([master.grad[::SAMPLING_STRIDE] for master in masters])
            losses = torch.stack(list(report.losses.values()))
            results.append({"loss": losses, "gradient": gradient, "norm": report.gradient_norm})
    return results


def _check_replays(replayed: list[Tensors], expected: list[Tensors]) -> None:
    for results, wanted in zip(replayed, expected, strict=True):
        for name, values in results.items():
            if not (error := relative_error(values, wanted[name])) <= REPLAY_TOLERANCE:
                raise MismatchError(f"a replayed step's {name} was off by {error:.1%}")


def main(folder: Path, seconds: int) -> None:
    # Unhandled, the alarm ends a process wherever it is stuck, even one whose parent has gone.
    signal.alarm(seconds)
    parent = os.getppid()
    with (folder / JOB).open("rb") as file:
        job: Job = pickle.load(file)  # the parent has just written it, in a private folder
    if job.world.device.type == "cuda":
        torch.cuda.set_device(job.world.device)
    verdicts = read_json(folder / VERDICTS)
    while (trial := job.next_trial(verdicts)) and os.getppid() == parent:
        signal.alarm(seconds)
        try:
            verdicts[trial.name] = {"seconds": run_trial(job, trial)}
        except MismatchError as error:
            verdicts[trial.name] = {"failure": str(error)}
        except Exception as error:
            # The GPU may be unusable to this process now. The parent reads the last line.
            sys.exit(f"{type(error).__name__}: {error}".splitlines()[0])
        write_json(folder / VERDICTS, verdicts)
        gc.collect()  # the last trial's engine and graphs
    if os.getppid() != parent:  # a signal ended the parent before it could clear up
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
