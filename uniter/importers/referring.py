"""Reads phrases and the boxes that they mean, from any table or from RefCOCO's official files."""

import pickle
from collections import defaultdict
from pathlib import Path
from typing import NoReturn

import pyarrow as pa

from uniter.data.annotations import CocoImages, Flaws, Record, name_and_size, read_array
from uniter.data.tables import Column, Row
from uniter.data.text_files import open_source
from uniter.errors import UniterError
from uniter.importers.format import (
    IMAGE,
    Example,
    Items,
    LeftOut,
    download_format,
    optional,
    table_format,
)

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
        side: row.integer(f"image_{side}", minimum=1)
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


def read_refcoco(path: Path, flaws: Flaws) -> Items:
    """Read a pickle of RefCOCO, RefCOCO+ or RefCOCOg, and the instances.json beside it."""
    refs, instances = _read_refs(path), path.with_name("instances.json")
    objects = _read_objects(instances)
    for ref in refs:
        with flaws:
            if (id_ := ref.text("ann_id")) not in objects:
                raise ref.error(f"{instances} has no annotation {id_}. Use this data set's.")
            shared = objects[id_] | {"split": ref.text("split")}
            for sentence in ref.records("sentences"):
                with flaws:
                    if sentence.is_empty("sent"):
                        yield LeftOut("their expression is empty")
                        continue
                    yield shared | {"id": sentence.text("sent_id"), "text": sentence.text("sent")}


class _DataUnpickler(pickle.Unpickler):
    """An unpickler that refuses globals, which are the only way for a pickle to run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")


def _read_refs(path: Path) -> list[Record]:
    with open_source(path, "rb") as file:
        try:
            refs = list(_DataUnpickler(file, encoding="utf-8").load())
        except Exception as error:  # a damaged pickle can raise anything
            raise UniterError(
                f"{path} is not a pickled list of plain data ({error}). "
                "Give the official refs(unc).p or refs(umd).p, or download it again."
            ) from error
    return [Record(f"{path}, [{number}]", ref) for number, ref in enumerate(refs)]


def _read_objects(path: Path) -> dict[str, Example]:
    """Return, by annotation id, all of an example that does not depend on its expression."""
    objects, true_boxes = {}, defaultdict[str, list[list[float]]](list)
    images, flaws = CocoImages(path, name_and_size), Flaws(path)
    for annotation in read_array(path, "annotations"):
        with flaws:
            id_, (name, size) = annotation.text("id"), images.of(annotation)
            x, y, width, height = box = annotation.numbers("bbox", 4)
            (boxes := true_boxes[name]).append([x, y, x + width, y + height])
            image = {"images": [name], "width": size[0], "height": size[1]}
            objects[id_] = image | {"box": box, "true_boxes": boxes}
    flaws.report()
    return objects


FORMAT = table_format(COLUMNS, example, **TARGETS)
REFCOCO = download_format(read_refcoco, TARGETS)
