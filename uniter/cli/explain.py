"""Draw the regions that a model aligns with each word, beside its answer."""

import argparse
from pathlib import Path

from uniter.cli import one_input
from uniter.errors import UniterError

SUFFIXES = (".png", ".html", ".json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out",
        metavar="FILE",
        type=Path,
        action="append",
        required=True,
        help="a .png picture, an .html page or the numbers as .json; repeat it for each",
    )
    add("--top", type=int, metavar="N", default=5, help="answers to show (default: %(default)s)")
    add("--photo", metavar="FILE", action="append", help="with --features, the photo to draw on")
    one_input.add_example_arguments(parser)
    one_input.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from uniter.inference.explain import explain, save_explanation

    predictor = one_input.open_predictor(arguments)
    example = one_input.read_example(predictor, arguments)
    explanation = explain(predictor, **example, top=arguments.top, photos=arguments.photo)
    for path in arguments.out:
        save_explanation(explanation, path)
        print(path)


def _check(arguments: argparse.Namespace) -> None:
    """Refuse what can be refused before the seconds that torch takes to import."""
    if not (arguments.image and arguments.text):
        raise UniterError("Give --image FILE and --text TEXT.")
    if arguments.photo and not arguments.features:
        raise UniterError("--photo needs --features. Without them, the photo is --image.")
    photos = one_input.check_paths(arguments, *arguments.photo or ())
    for path in arguments.out:
        if path.suffix.lower() not in SUFFIXES or path.is_dir():
            raise UniterError(f"--out {path} must be a file that ends in {', '.join(SUFFIXES)}.")
        if path.exists() and any(map(path.samefile, photos)):
            raise UniterError(f"--out {path} would replace the photo. Name another file.")
