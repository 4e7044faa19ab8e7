"""Reads tables that say whether a sentence is true of two images (NLVR2) or of one (SNLI-VE)."""

import re

import pyarrow as pa

from uniter.data.tables import Column, Row
from uniter.importers.format import IMAGE_HEADINGS, Example, optional, table_format

NLVR2_COLUMNS = [
    Column("sentence", ("text", "statement", "caption")),
    optional("left", "left_image", "image_left", "image1", "image_a"),
    optional("right", "right_image", "image_right", "image2", "image_b"),
    optional("label"),
    optional("identifier"),
    optional("id", "identifier"),
]
NLVR2_LABELS = dict.fromkeys(["true", "yes", "1"], "True")
NLVR2_LABELS |= dict.fromkeys(["false", "no", "0"], "False")
_IDENTIFIER = re.compile(r"(?P<pair>(?P<split>train|dev|test1|test2)-\d+-\d+)-\d+")

SNLI_COLUMNS = [
    Column("image", ("Flickr30K_ID", "Flikr30kID", *IMAGE_HEADINGS)),
    Column("hypothesis", ("sentence2", "sentence", "text")),
    optional("label", "gold_label"),
    optional("id", "pairID"),
]
# SNLI has "-" where its annotators did not agree.
SNLI_LABELS = {label: label for label in ("contradiction", "entailment", "neutral")} | {"-": None}


def nlvr2_example(row: Row) -> Example:
    label = row.choice("label", NLVR2_LABELS) if row.has("label") else None
    example = {"text": row.text("sentence"), "label": label}
    if {"left", "right"} <= row.values.keys():
        return example | {"images": [row.single("left"), row.single("right")]}
    if not (official := _IDENTIFIER.fullmatch(str(row.values.get("identifier")))):
        raise row.error(
            "there are no columns headed 'left' and 'right', and no identifier such as "
            "dev-850-0-0. Name the images' columns with --column left=HEADING and right=HEADING."
        )
    images = [f"{official['pair']}-img{side}.png" for side in (0, 1)]
    return example | {"images": images, "split": official["split"].replace("test1", "test")}


def snli_example(row: Row) -> Example:
    image, text = row.single("image"), row.text("hypothesis")
    label = row.choice("label", SNLI_LABELS) if row.has("label") else None
    return {"images": [image], "text": text, "label": label}


NLVR2 = table_format(NLVR2_COLUMNS, nlvr2_example, label=pa.string())
SNLI_VE = table_format(SNLI_COLUMNS, snli_example, label=pa.string())
