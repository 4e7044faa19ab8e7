"""What pretraining and finetuning share: from a config to its finished model."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from uniter.train.accounting import account_for_run
from uniter.train.config import TrainConfig
from uniter.train.engine import World
from uniter.train.loop import train
from uniter.train.output import Output

logger = logging.getLogger(__name__)


def run_to_end[Config: TrainConfig](
    config: Config, build: Callable[[Config, World], tuple[Any, ...]]
) -> Path:
    """`build` gives the model, the tokenizer and the task. A finished run does not call it."""
    output = Output(config)
    if not output.is_finished():
        world = World(config.precision, config.deepspeed)
        model, tokenizer, task = build(config, world)
        train(config, world, model, tokenizer, task)
        for account in account_for_run(config, task) if world.is_main else ():
            logger.info("%s", account)
    return output.model
