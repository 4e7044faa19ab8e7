"""Argument parsing and error reporting for every subcommand.

Subcommand files import their heavy dependencies inside `run`, so that `--help` is instant.
"""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from uniter.errors import UniterError

COMMANDS = {
    "import": "import_",
    "extract": "extract",
    "pretrain": "pretrain",
    "finetune": "finetune",
    "evaluate": "evaluate",
    "compare": "compare",
    "analyse": "analyse",
    "bench": "bench",
    "demo": "demo",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="uniter", description="Pretrain and finetune UNITER vision-language models."
    )
    # The deepspeed launcher passes this as well as setting LOCAL_RANK.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, file in COMMANDS.items():
        module = importlib.import_module(f"uniter.cli.{file}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    logger, handler = logging.getLogger("uniter"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        arguments.run(arguments)
    except (UniterError, OSError) as error:
        print(f"uniter: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("uniter: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
