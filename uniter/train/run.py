"""What pretraining and finetuning share: from a config to its finished model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from uniter.train.config import TrainConfig
from uniter.train.engine import World
from uniter.train.loop import train
from uniter.train.output import Output


def run_to_end[Config: TrainConfig](
    config: Config, build: Callable[[Config, World], tuple[Any, ...]]
) -> Path:
    """`build` gives the model, the tokenizer and the task. A finished run does not call it."""
    output = Output(config)
    if not output.is_finished():
        world = World(config.precision, config.deepspeed)
        train(config, world, *build(config, world))
    return output.model
