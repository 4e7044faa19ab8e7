"""One trial: the run's model takes the run's steps, with a combination of fast paths."""

import copy
from statistics import median

import torch

from uniter.batch import to_device
from uniter.model.encoder import encoder_of
from uniter.ops.devices import clock
from uniter.tasks.task import Step
from uniter.train.engine import Engine, build_engine
from uniter.train.engine.base import Tensors
from uniter.train.self_check.job import Job, MismatchError, Trial
from uniter.train.self_check.kernels import check_kernels, relative_error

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
    if not steps:
        return 0.0
    engine = build_engine(world, copy.deepcopy(job.model), job.optimizer)
    encoder_of(engine.model).gradient_checkpointing = job.activation_checkpointing
    trial._replace(graphs=False).apply(engine)
    expected = _results(engine, steps)
    if trial.graphs:
        engine.use_graphs()
        _results(engine, steps)  # the first step of each form is only a rehearsal
        _check_replays(_results(engine, steps), expected)

    seconds = []
    for _ in range(TIMED_PASSES):
        start = clock(world.device)
        for step in steps:
            engine.step(step, learning_rate=0.0)
        seconds.append((clock(world.device) - start) / len(steps))
    return median(seconds)


def _results(engine: Engine, steps: list[Step]) -> list[Tensors]:
    """The losses and gradients of each step, in each stage. The weights stay as they are."""
    results = []
    for stage in range(engine.model.stages):
        for number, step in enumerate(steps):
            torch.manual_seed(number)
            if engine.world.precision == "fp16":
                engine.loss_scale = FP16_LOSS_SCALE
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
