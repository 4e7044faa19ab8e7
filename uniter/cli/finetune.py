"""Finetune a model on a downstream task, or resume doing so."""

import argparse

from uniter.cli.pretrain import add_arguments

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> None:
    from uniter.train.config import FinetuneConfig
    from uniter.train.config_file import load_config
    from uniter.train.finetune import finetune

    finetune(load_config(FinetuneConfig, arguments.config, arguments.overrides))
