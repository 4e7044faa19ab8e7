"""The training loop, for every task and every engine."""

import logging

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from uniter.batch import to_device
from uniter.data.prefetch import prefetch
from uniter.model.encoder import Encoder
from uniter.model.loading import UniterPreTrainedModel
from uniter.ops.attention import attention_path
from uniter.tasks.task import Task
from uniter.train.best import Best
from uniter.train.checkpoints import drop_old_checkpoints, read_checkpoint, write_checkpoint
from uniter.train.config import TrainConfig
from uniter.train.engine import Engine, World, build_engine
from uniter.train.log import RunLog
from uniter.train.output import Output
from uniter.train.saver import Saver

logger = logging.getLogger(__name__)


def train(
    config: TrainConfig,
    world: World,
    model: UniterPreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    task: Task,
) -> None:
    """Train from the newest checkpoint, if there is one, and save `OUTPUT/model`."""
    output, saver = Output(config), Saver(model, tokenizer)
    with output.claim(world):
        engine, done = _start(config, world, model, output)
        best = Best(output.best, engine, saver)
        steps = prefetch(task.step, range(done, config.steps), world.device)
        with RunLog(world, output.folder, done, config.steps) as log:
            log.start_clock()
            for number, step in enumerate(steps, done + 1):
                if step.then:
                    step = to_device(step.then(engine.runner), world.device)
                _seed_dropout(config.seed, number, world)
                rate, stage = schedule(config, number, model.stages)
                log.record(number, step, engine.step(step, rate, stage))

                validate = _due(number, config.validate_every) or number == config.steps
                save = _due(number, config.save_every)
                if not (validate or save or _due(number, config.log_every)):
                    continue
                log.flush(rate)
                if validate:
                    log.scores(number, scores := task.validate(engine.runner))
                    best.consider(number, task.merit(scores))
                if save:
                    _save(output, engine, saver, number)
                log.start_clock()
        best.publish(output.model, config.steps)
    logger.info("Saved the model in %s", output.model)


def schedule(config: TrainConfig, number: int, stages: int = 1) -> tuple[float, int]:
    """The learning rate and the stage of a step, which counts from 1.

    Stages share the steps equally. In each, the rate warms up linearly, then decays linearly to
    reach zero just after the stage's last step.
    """
    stage = (number - 1) * stages // config.steps
    start, end = (-(-config.steps * each // stages) for each in (stage, stage + 1))
    warmup = max(round(config.optimizer.warmup * (end - start)), 1)
    share = min((number - start) / warmup, (end + 1 - number) / (end - start + 1 - warmup))
    return config.optimizer.learning_rate * share, stage


def should_compile(config: TrainConfig, world: World) -> bool:
    """By default only on a GPU, and not under ZeRO-3, whose hooks would cut every block apart."""
    if config.compile is None:
        return world.device.type == "cuda" and world.zero_stage != 3
    return config.compile


def _start(
    config: TrainConfig, world: World, model: UniterPreTrainedModel, output: Output
) -> tuple[Engine, int]:
    """The engine, and the number of steps already taken."""
    checkpoint = output.newest_checkpoint
    if checkpoint:
        logger.info("Resuming from %s", checkpoint)
        state = read_checkpoint(checkpoint)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(state.weights[name])
    engine = build_engine(world, model, config.optimizer)
    encoders = [module for module in model.modules() if isinstance(module, Encoder)]
    if compiled := bool(encoders) and should_compile(config, world):
        encoders[0].compile_blocks()
    if checkpoint:
        engine.restore(state)

    attention = attention_path(world.device, world.dtype, model.config.head_size)
    output.write_record(world, {"attention": attention, "compiled": compiled})
    blocks = f"{attention} attention and {'compiled' if compiled else 'eager'} blocks"
    logger.info(
        "Training on %d x %s in %s, %s, with %s",
        world.size,
        world.device.type,
        world.precision,
        f"under ZeRO-{world.zero_stage}" if world.zero_stage else "without DeepSpeed",
        blocks if encoders else "no encoder",
    )
    return engine, int(checkpoint.name) if checkpoint else 0


def _save(output: Output, engine: Engine, saver: Saver, number: int) -> None:
    state = engine.state()
    if engine.world.is_main:
        write_checkpoint(output.checkpoints / str(number), state, saver)
        drop_old_checkpoints(output.checkpoints, output.config.keep_checkpoints)


def _seed_dropout(seed: int, number: int, world: World) -> None:
    """Seeded anew at each step, so that a checkpoint needs no generator state."""
    value = int(np.random.SeedSequence([seed, number, world.rank]).generate_state(1, np.uint64)[0])
    if world.device.type == "cuda":
        torch.cuda.manual_seed(value)
    else:
        torch.default_generator.manual_seed(value)


def _due(number: int, every: int) -> bool:
    return every > 0 and number % every == 0
