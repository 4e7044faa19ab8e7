"""Draw a small data set, pretrain and finetune on it, and ask a question, in a few minutes."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="DIR",
        type=Path,
        nargs="?",
        default="runs/demo",
        help="default: runs/demo",
    )


def run(arguments: argparse.Namespace) -> None:
    from uniter.demo.run import run_demo

    run_demo(arguments.folder)
