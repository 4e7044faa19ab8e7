"""Go from a table and its photos to a trained model and a report, or resume doing so."""

import argparse

from uniter.cli.tables import add_encoding_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", metavar="TABLE", help="a row for each example: CSV, Excel, Parquet, JSON and more")
    add("--images", metavar="DIR", help="a folder, a zip or a tar (default: the table's photos)")
    add("--out", metavar="DIR", required=True, help="for the model, its config and report.html")
    add(
        "--task",
        choices=["vqa", "retrieval", "classification", "multilabel", "regression"],
        help="default: what the columns suggest",
    )
    add(
        "--minutes",
        metavar="N",
        type=float,
        default=15,
        help="the time to aim for, with extraction, which always finishes (default: 15)",
    )
    add(
        "--column",
        action="append",
        default=[],
        metavar="NAME=HEADING",
        help="the table's heading for image, text, label or split; NAME= for none",
    )
    add("--detector", metavar="NAME", help="one of `uniter extract` (default: siglip)")
    add_encoding_argument(parser)
    add("--weights", metavar="FILE", help="the detector's, if they are not its usual ones")
    add("settings", metavar="key=value", nargs="*", help="for the config, such as steps=1000")


def run(arguments: argparse.Namespace) -> None:
    from uniter.auto import fit

    fit(
        arguments.table,
        arguments.images,
        arguments.out,
        arguments.task,
        arguments.minutes,
        columns=dict(column.partition("=")[::2] for column in arguments.column),
        detector=arguments.detector,
        weights=arguments.weights,
        settings=arguments.settings,
        encoding=arguments.encoding,
    )
