"""Turn annotation files into an example table."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", metavar="FORMAT", help="such as captions (any CSV, TSV or JSONL), coco or flickr")
    add("sources", metavar="SOURCE", nargs="+", type=Path, help="annotation files")
    add("--out", metavar="DIR", required=True, type=Path, help="the folder for examples.parquet")
    add(
        "--column",
        metavar="NAME=HEADING",
        action="append",
        default=[],
        type=_pair,
        help="the heading of a table's column, such as caption=alt_text; NAME= ignores a column",
    )
    add("--split", metavar="NAME", help="the split of every row (default: the source's, or train)")
    add(
        "--split-file",
        metavar="NAME=FILE",
        action="append",
        default=[],
        type=_pair,
        help="a list of the images of one split; images in no list get the split `unlisted`",
    )
    add(
        "--rename-split",
        metavar="OLD=NEW",
        action="append",
        default=[],
        type=_pair,
        help="give a split another name before --holdout, such as dev=train",
    )
    add(
        "--holdout",
        metavar="FRACTION",
        default=0.0,
        type=float,
        help="move this fraction of the training images to val",
    )
    add(
        "--exclude",
        metavar="FILE",
        action="append",
        default=[],
        type=Path,
        help="a list of images to leave out",
    )
    add("--only-in", metavar="STORE", type=Path, help="leave out images this feature store lacks")
    add("--overwrite", action="store_true", help="replace a different table in DIR")


def run(arguments: argparse.Namespace) -> None:
    from uniter.importers import Selection, import_examples

    selection = Selection(
        split=arguments.split,
        split_files=[(split, Path(file).expanduser()) for split, file in arguments.split_file],
        renamed_splits=dict(arguments.rename_split),
        holdout=arguments.holdout,
        exclude=arguments.exclude,
        only_in=arguments.only_in,
    )
    summary = import_examples(
        arguments.format,
        arguments.sources,
        arguments.out,
        selection,
        columns=dict(arguments.column),
        overwrite=arguments.overwrite,
    )
    print(f"Wrote {sum(summary.splits.values()):,} examples to {arguments.out}\n{summary}")


def _pair(argument: str) -> tuple[str, str]:
    name, equals, value = argument.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, found {argument!r}")
    return name, value
