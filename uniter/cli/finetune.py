"""Finetune a model on a downstream task, or resume doing so."""

import argparse
import logging
import shlex
from pathlib import Path
from typing import Any

from uniter.cli.pretrain import add_arguments
from uniter.errors import UniterError

__all__ = ["add_arguments", "run"]

logger = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    from uniter.config import find_config

    find_config("finetune", arguments.config)  # before the seconds that torch takes to import
    from uniter.train.config import FinetuneConfig
    from uniter.train.config_file import load_config
    from uniter.train.finetune import finetune

    config = load_config(FinetuneConfig, arguments.config, arguments.overrides)
    _check_start(config, arguments)
    model = shlex.quote(str(finetune(config)))
    task = config.task_class()
    if task.ranks_pairs:
        logger.info("Try it: uniter search %s --images FOLDER --text TEXT", model)
    else:
        logger.info("Try it: uniter predict %s %s", model, _predict_options(config, task.required))


def _check_start(config: Any, arguments: argparse.Namespace) -> None:
    """Explain a preset's missing start model, whose path the user has never typed."""
    start = config.model.checkpoint
    is_chosen = Path(arguments.config).is_file() or any(
        override.startswith(("model=", "model.checkpoint=")) for override in arguments.overrides
    )
    if start and not (is_chosen or Path(start).exists() or (config.output / "model").exists()):
        raise UniterError(
            f"The preset {arguments.config} starts from {start}, which does not exist. Name a "
            "pretrained model with model.checkpoint=MODEL. For a first, small model, the presets "
            "vqa-tiny, retrieval-tiny, classification-tiny and regression-tiny need none."
        )


def _predict_options(config: Any, required: Any) -> str:
    if not config.has_features:
        return "--vector NAME=NUMBERS"
    is_pair = required.images == 2 and not required.store_per_image
    images = "--image LEFT --image RIGHT" if is_pair else "--image PHOTO"
    choices = " --choice TEXT" * 4 if "answer_choices" in required.texts else ""
    return f"{images} --text TEXT{choices}"
