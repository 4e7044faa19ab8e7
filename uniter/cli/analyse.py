"""Show whether a model uses interactions between modalities, and how its gates weigh them."""

import argparse
import json

from uniter.cli.evaluate import add_model_arguments, options_of
from uniter.cli.tables import markdown_table

SHOWN_LABELS = 20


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
    if found := analysis.get("interactions"):
        print(f"{found['examples']} examples, recombined over {', '.join(found['modalities'])}\n")
        shares = {part: {"share of variance": share} for part, share in found["variance"].items()}
        tables += [("part", shares), ("predicting with", found["scores"])]
    for kind, table in analysis["readings"].items():
        tables.append((f"mean {kind}", dict(list(table.items())[:SHOWN_LABELS])))
    print(
        "\n\n".join(markdown_table(title, rows, "{:.3f}".format) for title, rows in tables if rows)
    )
