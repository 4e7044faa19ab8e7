"""Plot the curves of one or more runs, finished or not."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", type=Path, nargs="+", help="a run's output folder, or its log.jsonl")
    add("--out", metavar="FILE", type=Path, help="a .png (default: report.png in the first RUN)")


def run(arguments: argparse.Namespace) -> None:
    from uniter.inference.report import report

    print(report(arguments.runs, arguments.out))
