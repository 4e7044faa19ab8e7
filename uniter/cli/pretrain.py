"""Pretrain a model on captioned images, or resume doing so."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a preset")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as steps=1000")


def run(arguments: argparse.Namespace) -> None:
    from uniter.train.config import PretrainConfig
    from uniter.train.config_file import load_config
    from uniter.train.pretrain import pretrain

    pretrain(load_config(PretrainConfig, arguments.config, arguments.overrides))
