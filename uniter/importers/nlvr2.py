"""NLVR2, and any table with two images, a sentence and whether it is true in each row."""

import re

import pyarrow as pa

from uniter.data.tables import Column, Row
from uniter.importers.format import Example
from uniter.importers.plain_tables import optional, table_format

COLUMNS = [
    Column("sentence", ("text", "statement", "caption")),
    optional("left", "left_image", "image_left", "image1", "image_a"),
    optional("right", "right_image", "image_right", "image2", "image_b"),
    optional("label"),
    optional("identifier"),
    optional("id", "identifier"),
]
LABELS = dict.fromkeys(["true", "yes", "1"], "True") | dict.fromkeys(["false", "no", "0"], "False")

_IDENTIFIER = re.compile(r"(?P<pair>(?P<split>train|dev|test1|test2)-\d+-\d+)-\d+")


def example(row: Row) -> Example:
    label = row.choice("label", LABELS) if row.has("label") else None
    return {"text": row.text("sentence"), "label": label} | _images(row)


def _images(row: Row) -> Example:
    if {"left", "right"} <= row.values.keys():
        return {"images": [row.single("left"), row.single("right")]}
    if not (official := _IDENTIFIER.fullmatch(str(row.values.get("identifier")))):
        raise row.error(
            "there are no columns headed 'left' and 'right', and no identifier such as "
            "dev-850-0-0. Name the images' columns with --column left=HEADING and right=HEADING."
        )
    images = [f"{official['pair']}-img{side}.png" for side in (0, 1)]
    return {"images": images, "split": official["split"].replace("test1", "test")}


FORMAT = table_format(COLUMNS, example, label=pa.string())
