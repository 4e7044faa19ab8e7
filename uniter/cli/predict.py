"""Ask a saved model about one photo, or about each row of a table."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from uniter.cli import one_input
from uniter.cli.evaluate import add_kernels_argument
from uniter.cli.tables import add_encoding_argument, printable
from uniter.errors import UniterError

ONE_INPUT = ("image", "text", "box", "choice", "rationale")
TABLE = ("images", "boxes", "column", "out")
TABLE_HELP = "It also takes --features, and --vector NAME=HEADING as `uniter import` does."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    one_input.add_example_arguments(parser)
    add = parser.add_argument
    add("--top", type=int, metavar="N", help="answers for each input (default: 5, and 1 in CSV)")
    add("--json", action="store_true", help="print JSON")
    add_kernels_argument(parser)

    group = parser.add_argument_group("a table", TABLE_HELP)
    add = group.add_argument
    add("--table", metavar="FILE", type=Path, help="any table with image and text columns")
    add("--images", metavar="DIR", nargs="+", help="folders, zips or tar shards of its photos")
    add("--boxes", metavar="FILE", help="their regions, as for `uniter extract`")
    add("--column", metavar="NAME=HEADING", action="append", help="the table's heading for NAME")
    add_encoding_argument(group)
    add("--out", metavar="FILE", help=".jsonl, or .csv for people (default: print JSON Lines)")
    one_input.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    # These checks come before the seconds that torch takes to import.
    relation = "does not go with" if arguments.table else "needs"
    for name in ONE_INPUT if arguments.table else TABLE:
        if getattr(arguments, name) is not None:
            raise UniterError(f"--{name} {relation} --table.")
    if not (arguments.table or arguments.image or arguments.vector):
        raise UniterError("Give --image FILE and --text TEXT, or --table FILE.")
    one_input.check_paths(arguments, arguments.table)
    if arguments.table:
        _predict_table(arguments)
    else:
        _predict_one(arguments)


def _predict_table(arguments: argparse.Namespace) -> None:
    from uniter.data.tables import open_table

    # Before the seconds that torch takes to import.
    table = open_table(arguments.table, arguments.encoding)
    table.check_size()

    from uniter.extract import SuppliedBoxes
    from uniter.inference.table import predict_table

    boxes = arguments.boxes and SuppliedBoxes(arguments.boxes, encoding=arguments.encoding)
    vectors = one_input.name_value_pairs(arguments.vector)
    count = predict_table(
        one_input.open_predictor(arguments, arguments.kernels),
        table,
        arguments.out,
        images=arguments.images or (),
        features=arguments.features or (),
        boxes=boxes,
        columns=one_input.name_value_pairs(arguments.column),
        vectors={name: headings.split(",") for name, headings in vectors.items()},
        top=arguments.top,
    )
    rows = table.rows_read
    if boxes:
        print(boxes.summary(), file=sys.stderr)
    if arguments.out:
        print(f"Wrote the predictions for {rows:,} rows to {arguments.out}", file=sys.stderr)
    # A row that cannot be predicted stops the command before it writes any.
    read = f"{count:,} inputs in " * (count != rows) + f"{rows:,} rows"
    print(f"Read {read}: {count:,} predicted, 0 left out", file=sys.stderr)


def _predict_one(arguments: argparse.Namespace) -> None:
    predictor = one_input.open_predictor(arguments, arguments.kernels)
    top = {} if arguments.top is None else {"top": arguments.top}
    prediction = predictor(**one_input.read_example(predictor, arguments), **top)
    if arguments.json:
        print(json.dumps(prediction, indent=2))
    else:
        print("\n".join(map(_line, prediction)) or "No label passes the model's threshold.")


def _line(answer: dict[str, Any]) -> str:
    """Format an answer with its score first, so that the lines of a ranking align."""
    shown = {key: f"{v:.6g}" if isinstance(v, float) else v for key, v in answer.items()}
    score = f"{answer['score']:.3f}  " if shown.pop("score", None) else ""
    rest = [str(v) if len(shown) == 1 else f"{key}: {v}" for key, v in shown.items()]
    return (score + printable(", ".join(rest))).strip()
