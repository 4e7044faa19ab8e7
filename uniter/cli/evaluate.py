"""Score a saved model on one split, and write its predictions or submission file."""

import argparse
import json
import os
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, writes="scores.json and the predictions")
    add = parser.add_argument
    add("--shortlist", type=int, metavar="N", help="retrieval: rerank N for each query; 0 for all")
    add_kernels_argument(parser)


def add_kernels_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels",
        action=argparse.BooleanOptionalAction,
        help="the Triton kernels (default: on an Ampere or later GPU, once they pass a check)",
    )


def add_model_arguments(parser: argparse.ArgumentParser, writes: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub id, or a .pt file of the original code")
    add("--examples", metavar="DIR", required=True, help="an example table")
    add("--features", metavar="DIR", action="append", help="a store; for VCR, two")
    add("--split", default="test", help="default: test")
    add("--out", metavar="DIR", help=f"where to write {writes}")
    add("--task", help="default: the model's own; `retrieval` scores a pretrained one zero-shot")
    add("--tokenizer", help="default: the model's own, or for a .pt file bert-base-cased")
    add("--precision", choices=["bf16", "fp16", "fp32"], help="default: the device's fastest")
    add("--allow-other-detector", action="store_true", help="accept another detector's features")
    add("--json", action="store_true", help="print JSON")


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options as the arguments of the Python function, which has the same names."""
    return {k: v for k, v in vars(arguments).items() if k not in ("json", "run", "local_rank")}


def run(arguments: argparse.Namespace) -> None:
    from uniter.train.evaluate import evaluate
    from uniter.train.log import score_table

    scores = evaluate(**options_of(arguments))
    if os.environ.get("RANK", "0") != "0":
        return
    if arguments.json:
        print(json.dumps(scores, indent=2))
    else:
        print(score_table(scores) if scores else "This split has no labels, so it has no scores.")
