"""Turn annotations into an example table, or ready features into a feature store."""

import argparse
import logging
from functools import partial
from pathlib import Path

from uniter.cli.tables import add_encoding_argument
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

# Written out, because importing the formats would slow down every command's --help.
FORMATS_HELP = """\
tables (CSV, TSV, Excel, Parquet, JSON, JSON Lines or .npz), and their columns:
  captions              image, caption
  vqa                   image, question, answers
  nlvr2, pairs          left, right, sentence, label; or the official files
  snli-ve, entailment   image, hypothesis, label; or the official files
  vcr, choices          image, question, answer_choices, rationale_choices,
                        answer_label, rationale_label; or the official files
  referring             image, text, box
  classification        image, text, label
  multilabel            image, text, labels
  regression            image, text, value
  vector-classification, vector-multilabel, vector-regression
                        the label alone, for training on --vector columns

other official downloads:
  coco                  captions_train2017.json
  flickr                Flickr8k.token.txt
  karpathy              dataset_coco.json
  visual-genome         region_descriptions.json
  img2dataset           tar shards, or their folder (Conceptual Captions, SBU)
  vqa-v2                questions files, and their annotations files
  refcoco               refs(unc).p or refs(umd).p, beside instances.json
  mm-imdb               the folder with split.json and dataset/

the original UNITER's text databases:
  txt-db                captions
  txt-db-vqa, txt-db-nlvr2, txt-db-snli-ve, txt-db-vcr, txt-db-refcoco

ready features, which take no option but --out:
  img-db                the original UNITER's image databases
  npz                   folders from the original UNITER's extractor
  bottom-up-tsv         bottom-up-attention TSV files
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = FORMATS_HELP, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add_many = partial(add, action="append", default=[])
    add_pairs = partial(add_many, type=_pair)
    add("format", metavar="FORMAT", help="one of those listed below")
    add("sources", metavar="SOURCE", nargs="+", type=Path, help="files or folders in that format")
    add("--out", metavar="DIR", required=True, type=Path, help="the folder to write to")
    add_pairs(
        "--column",
        metavar="NAME=HEADING",
        help="the heading of a table's column, such as caption=alt_text; NAME= ignores a column",
    )
    add_many(
        "--vector",
        metavar="NAME[=HEADING,...]",
        help="a further input for fusions, from a table's columns, such as audio=mfcc_*",
    )
    add_encoding_argument(parser)
    add("--split", metavar="NAME", help="the split of every row (default: the source's, or train)")
    add_pairs(
        "--split-file",
        metavar="NAME=FILE",
        help="a list of the images of one split; images in no list get the split `unlisted`",
    )
    add_pairs(
        "--rename-split",
        metavar="OLD=NEW",
        help="give a split another name before --holdout, such as dev=train",
    )
    add(
        "--holdout",
        metavar="FRACTION",
        default=0.0,
        type=float,
        help="move this fraction of the training images to val",
    )
    add_many("--exclude", metavar="FILE", type=Path, help="a list of images to leave out")
    add("--only-in", metavar="STORE", type=Path, help="leave out images this feature store lacks")
    add("--overwrite", action="store_true", help="replace a different table in DIR")


def run(arguments: argparse.Namespace) -> None:
    from uniter.importers import FORMATS, Selection, import_examples
    from uniter.importers.feature_formats import FEATURE_FORMATS
    from uniter.importers.features import import_features

    format, sources, out = arguments.format, arguments.sources, arguments.out
    selection = Selection(
        split=arguments.split,
        split_files=tuple((split, Path(file).expanduser()) for split, file in arguments.split_file),
        renamed_splits=dict(arguments.rename_split),
        holdout=arguments.holdout,
        exclude=tuple(arguments.exclude),
        only_in=arguments.only_in,
    )
    columns, overwrite = dict(arguments.column), arguments.overwrite
    pairs = (vector.partition("=") for vector in arguments.vector)
    vectors = {name: (headings or name).split(",") for name, _, headings in pairs}
    if format in FORMATS:
        summary = import_examples(
            format,
            sources,
            out,
            selection,
            columns=columns,
            vectors=vectors,
            overwrite=overwrite,
            encoding=arguments.encoding,
        )
        print(f"Wrote {sum(summary.splits.values()):,} examples to {out}\n{summary}")
        if list(summary.splits) == ["train"] and selection == Selection():
            logger.info("Nothing is left to validate on. For that, add --holdout 0.1 --overwrite.")
    elif format not in FEATURE_FORMATS:
        names = ", ".join([*FORMATS, *FEATURE_FORMATS])
        raise UniterError(f"There is no format {format!r}. Choose from {names}.")
    elif columns or vectors or overwrite or selection != Selection():
        raise UniterError(f"{format} holds features, and takes no option but --out.")
    else:
        print(import_features(format, sources, out))


def _pair(argument: str) -> tuple[str, str]:
    name, equals, value = argument.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, found {argument!r}")
    return name, value
