"""The training loop, for every task and every engine."""

import logging
import math
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from uniter.batch import to_device
from uniter.data.packing import Step
from uniter.data.prefetch import prefetch
from uniter.errors import Stopped
from uniter.model.loading import UniterPreTrainedModel
from uniter.tasks.task import TrainingPlan
from uniter.train import signals
from uniter.train.checkpoints import BestModel, Checkpoints, Progress, Saver
from uniter.train.config import TrainConfig
from uniter.train.engine import Engine, TrainingState, World, build_engine
from uniter.train.engine.trackers import open_trackers
from uniter.train.fast_paths import choose_fast_paths
from uniter.train.log import Callback, RunLog
from uniter.train.lora import BASE
from uniter.train.output import Output

logger = logging.getLogger(__name__)


def train(
    config: TrainConfig,
    world: World,
    model: UniterPreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    task: TrainingPlan,
    callback: Callback | None = None,
) -> None:
    """Train from the newest checkpoint, if there is one, and save `OUTPUT/model`.

    On SIGTERM or SIGUSR1 to any rank, this saves a checkpoint and raises `Stopped` on all of them.
    """
    for _ in take_steps(config, world, model, tokenizer, task, callback):
        pass


def take_steps(
    config: TrainConfig,
    world: World,
    model: UniterPreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    task: TrainingPlan,
    callback: Callback | None = None,
) -> Iterator[Step]:
    """Do the work of `train`, and yield each step once it has been taken."""
    output, saver = Output(config), Saver(model, tokenizer)
    with output.claim(world):
        if output.is_finished():  # by a run that held the folder while this one read its data
            return
        checkpoints = Checkpoints(output.checkpoints, world, saver, config.keep_checkpoints)
        state, progress = checkpoints.resume()
        if not state and model.starts_from_baseline:
            progress = Progress(owes_validation=True)
        engine = _start_engine(config, world, model, task, output, state)
        del state  # three times the size of the model
        best = BestModel(output.best, engine, saver)
        tracking: AbstractContextManager[list[Any]] = nullcontext([])
        if world.is_main:
            tracking = open_trackers(config, output.read_record()["run_id"], progress.step)
        with tracking as trackers, signals.while_training():
            log = RunLog(world, output.folder, progress, config.steps, trackers, callback)
            with closing(log):
                loop = _Loop(config, task, engine, checkpoints, best, log, progress)
                yield from loop.run()
            best.publish(output.model, loop.progress.step)
    logger.info("Saved the model in %s", output.model)


@dataclass
class _Loop:
    config: TrainConfig
    task: TrainingPlan
    engine: Engine
    checkpoints: Checkpoints
    best: BestModel
    log: RunLog
    progress: Progress

    def run(self) -> Iterator[Step]:
        config, done = self.config, self.progress.step
        steps = prefetch(self.task.step, range(done, config.steps), self.engine.world.device)
        try:
            self._validate_if_owed()
            for number, step in enumerate(steps, done + 1):
                if self.log.ends_early:
                    logger.info("\nThe callback ended the run after step %d.", number - 1)
                    break
                self._stop_if_signalled()
                self._step(number, step)
                if _is_due(number, config.log_every):
                    self.log.flush()
                if _is_due(number, config.save_every):
                    self._save_checkpoint()  # first, as validation may run out of memory
                if self.log.ends_early:  # a run's last step is always validated
                    self.progress = Progress(number, owes_validation=True)
                self._validate_if_owed()
                yield step
        except Stopped:
            self._save_checkpoint()
            logger.warning(
                "\nStopped by a signal after step %d. The same command resumes.", self.progress.step
            )
            raise

    def _step(self, number: int, step: Step) -> None:
        config, engine = self.config, self.engine
        if step.then:
            step = to_device(step.then(engine.runner), engine.world.device)
        _seed_dropout(config.seed, number, engine.world)
        rate, stage = schedule(config, number, engine.model.stages)
        self.log.record_step(number, step, rate, engine.step(step, rate, stage))
        validates = _is_due(number, config.validate_every) or number == config.steps
        self.progress = Progress(number, owes_validation=validates)

    def _validate_if_owed(self) -> None:
        if not self.progress.owes_validation:
            return
        number, runner = self.progress.step, self.engine.runner

        def call(*arguments: Any) -> Any:
            self._stop_if_signalled()
            return runner.call(*arguments)

        self.log.flush()
        try:
            scores = self.task.validate(replace(runner, call=call))
        except Exception:
            if self.engine.world.size == 1:  # saving takes all ranks, and the others may go on
                self._save_checkpoint()
            raise
        self.log.record_validation(number, scores)
        self.best.save_if_better(number, self.task.validation_score(scores))
        self.progress = Progress(number)
        self.log.start_clock()

    def _save_checkpoint(self) -> None:
        self.log.flush()  # which raises if a step was not finite
        self.checkpoints.save(self.engine, self.progress)
        self.log.start_clock()

    def _stop_if_signalled(self) -> None:
        if self.engine.world.should_stop():
            raise Stopped


def schedule(config: TrainConfig, number: int, stages: int = 1) -> tuple[float, int]:
    """Return the learning rate and the stage of a step, which counts from 1.

    Stages share the steps equally. In each, the rate warms up linearly, then follows
    `optimizer.schedule` to reach zero just after the stage's last step.
    """
    settings, stage = config.optimizer, (number - 1) * stages // config.steps
    start, end = (-(-config.steps * n // stages) for n in (stage, stage + 1))
    warmup = max(round(settings.warmup * (end - start)), 1)
    decay = end - start - warmup
    if settings.schedule == "constant":
        decay = min(round(settings.decay * (end - start)), decay)
    factor = min((end + 1 - number) / (decay + 1), 1)
    if settings.schedule == "cosine":
        factor = (1 - math.cos(math.pi * factor)) / 2
    return settings.learning_rate * min((number - start) / warmup, factor), stage


def _start_engine(
    config: TrainConfig,
    world: World,
    model: UniterPreTrainedModel,
    task: TrainingPlan,
    output: Output,
    state: TrainingState | None,
) -> Engine:
    """Build the engine with its fast paths and any saved state, and record how the run starts."""
    if state:
        for name, parameter in model.named_parameters():
            if BASE not in name:  # the checkpoint has these merged, so they stay the start model's
                parameter.data.copy_(state.weights[name])
    record = output.read_record() if state else {}
    paths = choose_fast_paths(config, world, model, task, record)
    engine = build_engine(world, model, config.optimizer)
    if state:
        engine.restore(state)
    paths.apply(config, engine)
    run_id = record.get("run_id") or secrets.token_hex(4)  # by which trackers know a resumed run
    output.write_record(world, paths._asdict() | {"run_id": run_id, "steps": config.steps})
    logger.info(
        "Training on %d x %s in %s, %s, with %s",
        world.size,
        world.device.type,
        world.precision,
        f"under ZeRO-{world.zero_stage}" if world.zero_stage else "without DeepSpeed",
        paths,
    )
    return engine


def _seed_dropout(seed: int, number: int, world: World) -> None:
    """Seed the generator anew at each step, so that a checkpoint needs no generator state."""
    value = int(np.random.SeedSequence([seed, number, world.rank]).generate_state(1, np.uint64)[0])
    if world.device.type == "cuda":
        torch.cuda.manual_seed(value)
    else:
        torch.default_generator.manual_seed(value)


def _is_due(number: int, every: int) -> bool:
    return every > 0 and number % every == 0
