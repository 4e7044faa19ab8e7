"""Argument parsing and error reporting for every subcommand.

Subcommand files import their heavy dependencies inside `run`, so that `--help` is instant.
"""

import argparse
import importlib
import keyword
import logging
import os
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

from uniter.cli.process import tune_process
from uniter.errors import Stopped, UniterError
from uniter.train import signals

# Each has a module of its name in this package, with `add_arguments` and `run`.
COMMANDS = (
    "fit import extract check pretrain finetune evaluate predict embed search explain "
    "export report compare analyse bench demo"
).split()
TRAINING = ("fit", "pretrain", "finetune", "compare")
FIRST_STEPS = """\
from photos and a table of image, question and answer, to a model:
  uniter fit questions.csv --images photos --out runs/q
  uniter predict runs/q/model --image new.jpg --text "What colour is the wall?"
"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="uniter",
        description="Pretrain and finetune UNITER vision-language models.",
        epilog=FIRST_STEPS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    # The deepspeed launcher passes this as well as setting LOCAL_RANK.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        file = f"{name}_" if keyword.iskeyword(name) else name
        module = importlib.import_module(f"uniter.cli.{file}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Tune this process for a command, run the command, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    command = arguments.run.__module__.removeprefix("uniter.cli.")
    tune_process(runs_networks=command in (*TRAINING, "extract", "demo", "bench"))
    logger, handler = logging.getLogger("uniter"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    # Pillow warns, without naming the file, of photos that we either read or refuse by name.
    warnings.filterwarnings("ignore", module="PIL")
    try:
        with signals.from_the_start() if command in TRAINING else nullcontext():
            arguments.run(arguments)
    except Stopped:
        return Stopped.STATUS
    except (UniterError, OSError) as error:
        return _fail(1, str(error))
    except KeyboardInterrupt:
        return _fail(130, "interrupted")
    except RuntimeError:
        if signals.is_one_of_several_ranks():
            signals.exit_if_signalled_in_start_up()
            # If this only echoes another rank's death, the watchdog now ends us in one line.
            time.sleep(1)
        raise
    finally:
        logger.removeHandler(handler)
    return 0


def _fail(status: int, message: str) -> int:
    if signals.is_one_of_several_ranks():
        signals.exit_now(status, f"rank {os.environ['RANK']}: {message}")
    print(f"uniter: {message}", file=sys.stderr)
    return status
