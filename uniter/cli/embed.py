"""Write a model's vectors of photos, of texts, or of a table's pairs of them."""

import argparse
from pathlib import Path

from uniter.cli import one_input
from uniter.cli.tables import add_encoding_argument
from uniter.errors import UniterError

TITLES = {"image": "photos", "text": "texts", "image text": "pairs"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, type=Path, help="a .parquet file")

    group = parser.add_argument_group("what to embed")
    either = group.add_mutually_exclusive_group().add_argument
    either("--table", metavar="FILE", type=Path, help="any table with images, texts or both")
    either("--texts", metavar="FILE", type=Path, help="a text on each line")
    add = group.add_argument
    add("--images", metavar="DIR", nargs="+", help="the table's photos, or all that these hold")
    add("--features", metavar="DIR", help="a store, instead of photos")
    add("--boxes", metavar="FILE", help="the photos' regions, as for `uniter extract`")
    add("--column", metavar="NAME=HEADING", action="append", help="NAME= ignores image or text")
    add_encoding_argument(group)
    one_input.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    # These checks come before the seconds that torch takes to import.
    if not (arguments.table or arguments.texts or arguments.images or arguments.features):
        raise UniterError("Give --images DIR, --texts FILE or --table FILE.")
    if arguments.texts and (arguments.images or arguments.features):
        raise UniterError("--texts has no images. For pairs, give a --table of both.")
    if arguments.column and not arguments.table:
        raise UniterError("--column needs --table.")
    from uniter.data.tables import open_table
    from uniter.inference.caption_file import CaptionFile

    table, columns = None, one_input.name_value_pairs(arguments.column)
    if arguments.table:
        table = open_table(arguments.table, arguments.encoding)
    elif arguments.texts:
        table, columns = CaptionFile(arguments.texts, {}, arguments.encoding).open(), {"image": ""}

    from uniter.extract import SuppliedBoxes
    from uniter.inference.embed_table import embed_table

    count, sides = embed_table(
        one_input.open_predictor(arguments),
        table,
        arguments.out,
        images=arguments.images or (),
        features=arguments.features,
        boxes=arguments.boxes and SuppliedBoxes(arguments.boxes, encoding=arguments.encoding),
        columns=columns,
    )
    print(f"Wrote the vectors of {count:,} {TITLES[' '.join(sides)]} to {arguments.out}")
