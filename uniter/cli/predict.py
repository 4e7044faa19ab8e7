"""Ask a saved model about one photo, or about each row of a table."""

import argparse
import json
import sys
import warnings
from pathlib import Path
from typing import Any

from uniter.cli.extract import box_count
from uniter.errors import UniterError

ONE_INPUT = ("image", "text", "box", "choice", "rationale")
TABLE = ("images", "boxes", "column", "out")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub id, or a .pt file of the original code")
    add("--top", type=int, metavar="N", help="answers for each input (default: 5, and 1 in CSV)")
    add("--features", metavar="DIR", action="append", help="a store, instead of photos")
    add(
        "--vector",
        action="append",
        metavar="NAME=VALUE",
        help="a fusion's ready vector: its numbers, or with --table its headings",
    )

    add = parser.add_argument_group("one input").add_argument
    add("--image", metavar="FILE", action="append", help="for NLVR2, twice: left, then right")
    add("--text", help="a question, caption or phrase; a pretrained model fills any [MASK]")
    add(
        "--box",
        type=float,
        nargs=4,
        action="append",
        metavar=("X1", "Y1", "X2", "Y2"),
        help="a region in pixels, instead of the detector's; repeat it for each",
    )
    add("--choice", metavar="TEXT", action="append", help="for VCR, four times")
    add("--rationale", metavar="TEXT", action="append", help="for VCR, four times or not at all")
    add("--json", action="store_true", help="print JSON")

    add = parser.add_argument_group("a table").add_argument
    add("--table", metavar="FILE", type=Path, help="CSV, TSV or JSONL, with image and text columns")
    add("--images", metavar="DIR", nargs="+", help="folders, zips or tar shards of its photos")
    add("--boxes", metavar="FILE", help="their regions, as for `uniter extract`")
    add("--column", metavar="NAME=HEADING", action="append", help="the table's heading for NAME")
    add("--out", metavar="FILE", help=".jsonl, or .csv for people (default: print JSON Lines)")

    add = parser.add_argument_group("what the model does not say").add_argument
    add("--tokenizer", help="default: the model's own, or for a .pt file bert-base-cased")
    add("--detector", metavar="NAME", help="default: the model's own")
    add("--weights", metavar="FILE", help="the detector's, if they are not on the hub")
    add("--num-boxes", type=box_count, metavar="N[-M]", help="default: as in training")
    add("--allow-other-detector", action="store_true", help="accept another detector's features")

    add = parser.add_argument_group("running").add_argument
    add("--device", help="default: the GPU, if there is one")
    add(
        "--precision",
        choices=["bf16", "fp16", "fp32"],
        help="default: fp32, and for the detector the device's fastest",
    )


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from PIL import Image

    from uniter.extract import BoxRule
    from uniter.inference.predictor import Predictor

    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # such a photo is refused
    names = ("device", "precision", "tokenizer", "detector", "weights", "allow_other_detector")
    predictor = Predictor.from_pretrained(
        arguments.model,
        rule=arguments.num_boxes and BoxRule(*arguments.num_boxes),
        **{name: getattr(arguments, name) for name in names},
    )
    (_table if arguments.table else _one_input)(predictor, arguments)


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


def _table(predictor: Any, arguments: argparse.Namespace) -> None:
    from uniter.extract import SuppliedBoxes
    from uniter.inference.table import predict_table

    count = predict_table(
        predictor,
        arguments.table,
        arguments.out,
        images=arguments.images or (),
        features=arguments.features or (),
        boxes=arguments.boxes and SuppliedBoxes(arguments.boxes),
        columns=_pairs(arguments.column),
        vectors={name: each.split(",") for name, each in _pairs(arguments.vector).items()},
        top=arguments.top,
    )
    if arguments.out:
        print(f"Wrote the predictions for {count:,} rows to {arguments.out}", file=sys.stderr)


def _one_input(predictor: Any, arguments: argparse.Namespace) -> None:
    from uniter.inference.predictor import TOP
    from uniter.inference.table_images import stored_regions

    images = arguments.image
    if arguments.features:
        images = stored_regions(predictor.processor.finder, arguments.features, images or [])
    prediction = predictor(
        images,
        arguments.text,
        arguments.box,
        TOP if arguments.top is None else arguments.top,
        answer_choices=arguments.choice,
        rationale_choices=arguments.rationale,
        vectors={n: _numbers(n, text) for n, text in _pairs(arguments.vector).items()} or None,
    )
    if arguments.json:
        print(json.dumps(prediction, indent=2))
    else:
        print("\n".join(map(_line, prediction)) or "No label passes the model's threshold.")


def _pairs(options: list[str] | None) -> dict[str, str]:
    return dict(option.partition("=")[::2] for option in options or ())


def _numbers(name: str, text: str) -> Any:
    try:
        return json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
    except ValueError as error:
        raise UniterError(f"Write --vector {name}=0.5,1,2, or a JSON list of lists.") from error


def _line(answer: dict[str, Any]) -> str:
    """The score first, so that the lines of a ranking align."""
    shown = {key: f"{v:.6g}" if isinstance(v, float) else v for key, v in answer.items()}
    score = f"{answer['score']:.3f}  " if shown.pop("score", None) else ""
    rest = [str(v) if len(shown) == 1 else f"{key}: {v}" for key, v in shown.items()]
    # A model from outside must not write control codes to the terminal.
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in ", ".join(rest))
    return (score + text).strip()
