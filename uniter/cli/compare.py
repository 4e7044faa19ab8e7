"""Finetune with several fusions and seeds, and print a table of their scores."""

import argparse
from statistics import fmean, stdev

from uniter.cli import pretrain
from uniter.cli.tables import markdown_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pretrain.add_arguments(parser)
    add = parser.add_argument
    add(
        "--fusions", metavar="A,B", default="", help="`plain` is the task's own head (default: all)"
    )
    add("--seeds", type=int, default=3, help="default: 3")
    add("--split", default="test", help="default: test")


def run(arguments: argparse.Namespace) -> None:
    from uniter.analysis.compare import compare
    from uniter.train.config import FinetuneConfig
    from uniter.train.config_file import load_config

    config = load_config(FinetuneConfig, arguments.config, arguments.overrides)
    fusions = [name.strip() for name in arguments.fusions.split(",") if name]
    results = compare(config, fusions, arguments.seeds, arguments.split)
    print(markdown_table("fusion", results, _mean_and_deviation))


def _mean_and_deviation(values: list[float]) -> str:
    return f"{fmean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")
