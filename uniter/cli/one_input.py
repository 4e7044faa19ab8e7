"""The options that name a saved model and one example, for `predict`, `search` and `explain`."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from uniter.cli.extract import box_count
from uniter.errors import UniterError


def add_example_arguments(parser: argparse.ArgumentParser) -> None:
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
    add("--vector", metavar="NAME=NUMBERS", action="append", help="a fusion's ready vector")
    add("--features", metavar="DIR", action="append", help="a store that has --image")


def add_model_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    kinds = "a folder, a hub id, or a .pt file of the original code"
    parser.add_argument("model", metavar="MODEL", nargs="?" if optional else None, help=kinds)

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
        help="default: the device's fastest, but fp32 for the model on a CPU",
    )


def check_paths(arguments: argparse.Namespace, *others: Path | str | None) -> list[Path]:
    """Return the files and folders that the command reads, and refuse any that is missing."""
    photos = [] if arguments.features else arguments.image or []
    paths = [Path(path) for path in (*others, *photos) if path is not None]
    for path in paths:
        if not path.exists():
            raise UniterError(f"{path} does not exist. Check the path.")
    return paths


def name_value_pairs(options: Iterable[str] | None) -> dict[str, str]:
    return dict(option.partition("=")[::2] for option in options or ())


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `Predictor.from_pretrained` that the user gave."""
    from uniter.extract import BoxRule

    names = ("device", "precision", "tokenizer", "detector", "weights", "allow_other_detector")
    options = {name: getattr(arguments, name) for name in names}
    options["rule"] = arguments.num_boxes and BoxRule(*arguments.num_boxes)
    return {name: value for name, value in options.items() if value}


def open_predictor(arguments: argparse.Namespace, kernels: bool | None = None) -> Any:
    from uniter.inference.predictor import Predictor

    return Predictor.from_pretrained(arguments.model, kernels=kernels, **model_options(arguments))


def read_example(predictor: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `Predictor.__call__`."""
    images = arguments.image
    if arguments.features:
        images = predictor.processor.finder.look_up(arguments.features, images or [])
    vectors = name_value_pairs(arguments.vector)
    return {
        "image": images,
        "text": arguments.text,
        "boxes": arguments.box,
        "answer_choices": arguments.choice,
        "rationale_choices": arguments.rationale,
        "vectors": {name: _numbers(name, text) for name, text in vectors.items()} or None,
    }


def _numbers(name: str, text: str) -> Any:
    try:
        return json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
    except ValueError as error:
        raise UniterError(f"Write --vector {name}=0.5,1,2, or a JSON list of lists.") from error
