"""Any table with an image, a phrase and the box that it means in each row."""

import pyarrow as pa

from uniter.data.tables import Column, Row
from uniter.importers.format import Example
from uniter.importers.plain_tables import IMAGE, optional, table_format

COLUMNS = [
    IMAGE,
    Column("text", ("expression", "phrase", "sentence", "sent", "caption")),
    optional("box", "bbox"),
    optional("x"),
    optional("y"),
    optional("width", "w"),
    optional("height", "h"),
    optional("x1", "xmin", "left"),
    optional("y1", "ymin", "top"),
    optional("x2", "xmax", "right"),
    optional("y2", "ymax", "bottom"),
    optional("image_width"),
    optional("image_height"),
    optional("id", "sent_id"),
]
TARGETS = {"box": pa.list_(pa.float64()), "width": pa.int32(), "height": pa.int32()}


def example(row: Row) -> Example:
    size = {
        side: row.integer(f"image_{side}", least=1)
        for side in ("width", "height")
        if row.has(f"image_{side}")
    }
    if (box := _box(row)) and (min(box[2:]) <= 0 or max(box) <= 1):
        raise row.error(
            f"x, y, width and height are {box}. Give a box with an area, in pixels, not fractions."
        )
    return {"images": [row.single("image")], "text": row.text("text"), "box": box} | size


def _box(row: Row) -> list[float] | None:
    if row.has("box"):
        return row.numbers("box", 4)
    if any(map(row.has, ("x", "y"))):
        return _numbers(row, "x", "y", "width", "height")
    if any(map(row.has, corners := ("x1", "y1", "x2", "y2"))):
        x1, y1, x2, y2 = _numbers(row, *corners)
        return [x1, y1, x2 - x1, y2 - y1]
    return None


def _numbers(row: Row, *names: str) -> list[float]:
    if missing := [name for name in names if name not in row.values]:
        raise row.error(
            f"the box needs {', '.join(names)}. Add the {missing[0]}, or choose its column with "
            f"--column {missing[0]}=HEADING."
        )
    return list(map(row.number, names))


FORMAT = table_format(COLUMNS, example, **TARGETS)
