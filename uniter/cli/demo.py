"""Draw a small data set, pretrain and finetune on it, and ask a question, in a few minutes."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "default: %(default)s"
    parser.add_argument("dir", metavar="DIR", type=Path, nargs="?", default="runs/demo", help=about)


def run(arguments: argparse.Namespace) -> None:
    from uniter.demo import run_demo

    run_demo(arguments.dir)
