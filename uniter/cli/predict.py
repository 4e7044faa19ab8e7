"""Ask a saved model about one photo, or about each row of a table."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from uniter.cli.one_input import (
    add_example_arguments,
    add_model_arguments,
    open_predictor,
    read_example,
)
from uniter.cli.tables import add_encoding_argument, printable
from uniter.errors import UniterError

ONE_INPUT = ("image", "text", "box", "choice", "rationale")
TABLE = ("images", "boxes", "column", "out")
TABLE_HELP = "It also takes --features, and --vector NAME=HEADING as `uniter import` does."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_example_arguments(parser)
    add = parser.add_argument
    add("--top", type=int, metavar="N", help="answers for each input (default: 5, and 1 in CSV)")
    add("--json", action="store_true", help="print JSON")

    group = parser.add_argument_group("a table", TABLE_HELP)
    add = group.add_argument
    add("--table", metavar="FILE", type=Path, help="any table with image and text columns")
    add("--images", metavar="DIR", nargs="+", help="folders, zips or tar shards of its photos")
    add("--boxes", metavar="FILE", help="their regions, as for `uniter extract`")
    add("--column", metavar="NAME=HEADING", action="append", help="the table's heading for NAME")
    add_encoding_argument(group)
    add("--out", metavar="FILE", help=".jsonl, or .csv for people (default: print JSON Lines)")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    if arguments.table:
        _table(arguments)
    else:
        _one_input(open_predictor(arguments), arguments)


def _check(arguments: argparse.Namespace) -> None:
    """What can be refused before the seconds that torch takes to import."""
    for name in ONE_INPUT if arguments.table else TABLE:
        if getattr(arguments, name) is not None:
            raise UniterError(
                f"--{name} {'does not go with' if arguments.table else 'needs'} --table."
            )
    if not (arguments.table or arguments.image or arguments.vector):
        raise UniterError("Give --image FILE and --text TEXT, or --table FILE.")
    photos = [] if arguments.features else arguments.image or []
    for path in [arguments.table] if arguments.table else map(Path, photos):
        if not path.exists():
            raise UniterError(f"{path} does not exist. Check the path.")


def _table(arguments: argparse.Namespace) -> None:
    from uniter.data.tables import open_table

    # Before the seconds that torch takes to import.
    table = open_table(arguments.table, arguments.encoding)
    table.check_size()

    from uniter.extract import SuppliedBoxes
    from uniter.inference.table import predict_table

    boxes = arguments.boxes and SuppliedBoxes(arguments.boxes, encoding=arguments.encoding)
    count = predict_table(
        open_predictor(arguments),
        table,
        arguments.out,
        images=arguments.images or (),
        features=arguments.features or (),
        boxes=boxes,
        columns=_pairs(arguments.column),
        vectors={name: each.split(",") for name, each in _pairs(arguments.vector).items()},
        top=arguments.top,
    )
    if boxes:
        print(boxes.summary(), file=sys.stderr)
    if arguments.out:
        print(
            f"Wrote the predictions for {table.rows_read:,} rows to {arguments.out}",
            file=sys.stderr,
        )
    # A row that cannot be predicted stops the command before it writes any.
    read = f"{count:,} inputs in " * (count != table.rows_read) + f"{table.rows_read:,} rows"
    print(f"Read {read}: {count:,} predicted, 0 left out", file=sys.stderr)


def _one_input(predictor: Any, arguments: argparse.Namespace) -> None:
    from uniter.inference.predictor import TOP

    top = TOP if arguments.top is None else arguments.top
    prediction = predictor(**read_example(predictor, arguments), top=top)
    if arguments.json:
        print(json.dumps(prediction, indent=2))
    else:
        print("\n".join(map(_line, prediction)) or "No label passes the model's threshold.")


def _pairs(options: list[str] | None) -> dict[str, str]:
    return dict(option.partition("=")[::2] for option in options or ())


def _line(answer: dict[str, Any]) -> str:
    """The score first, so that the lines of a ranking align."""
    shown = {key: f"{v:.6g}" if isinstance(v, float) else v for key, v in answer.items()}
    score = f"{answer['score']:.3f}  " if shown.pop("score", None) else ""
    rest = [str(v) if len(shown) == 1 else f"{key}: {v}" for key, v in shown.items()]
    return (score + printable(", ".join(rest))).strip()
