"""Show whether a model uses interactions between modalities, and how its gates weigh them."""

import argparse
import json

from uniter.cli.evaluate import add_model_arguments, options_of
from uniter.cli.tables import markdown_table

MAX_LABELS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, writes="analysis.json and the plots")
    parser.add_argument("--count", type=int, metavar="N", help="how many examples to recombine")


def run(arguments: argparse.Namespace) -> None:
    from uniter.analysis.analyse import analyse

    analysis = analyse(**options_of(arguments))
    if arguments.json:
        print(json.dumps(analysis, indent=2))
        return
    tables = []
    if interactions := analysis.get("interactions"):
        modalities = ", ".join(interactions["modalities"])
        print(f"{interactions['examples']} examples, recombined over {modalities}\n")
        shares = {part: {"share of variance": v} for part, v in interactions["variance"].items()}
        tables += [("part", shares), ("predicting with", interactions["scores"])]
    for kind, table in analysis["readings"].items():
        tables.append((f"mean {kind}", dict(list(table.items())[:MAX_LABELS_SHOWN])))
    print(
        "\n\n".join(markdown_table(title, rows, "{:.3f}".format) for title, rows in tables if rows)
    )
