"""Score a saved model on held-out examples."""

import argparse
import json
import os
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model's folder or hub id")
    parser.add_argument("--examples", type=Path, required=True, help="an example table")
    parser.add_argument("--features", type=Path, required=True, help="a feature store")
    parser.add_argument("--split", default="test", help="default: test")
    parser.add_argument(
        "--precision", choices=["bf16", "fp16", "fp32"], help="default: the fastest"
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")


def run(arguments: argparse.Namespace) -> None:
    from uniter.train.log import score_table
    from uniter.train.pretrain import score_pretrained

    scores = score_pretrained(
        arguments.model,
        arguments.examples,
        arguments.features,
        arguments.split,
        arguments.precision,
    )
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(scores, indent=2) if arguments.json else score_table(scores))
