"""Boxes that the user supplies, in a COCO instances file or a table with a row for each box."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from uniter.data.image_keys import match_keys
from uniter.data.store.format import MAX_REGIONS
from uniter.data.tables import Column, read_table
from uniter.errors import UniterError
from uniter.files import read_json, sha256

logger = logging.getLogger(__name__)

IMAGE = Column("image", ("file_name", "file", "image_path", "image_id"))
CORNERS = (
    Column("x1", ("xmin", "left")),
    Column("y1", ("ymin", "top")),
    Column("x2", ("xmax", "right")),
    Column("y2", ("ymax", "bottom")),
)


def normalise_boxes(boxes: ArrayLike, width: int, height: int) -> np.ndarray:
    """One image's boxes [n, 4] in pixels, checked, clipped to it and divided by its size."""
    wanted = (
        f"Give 1 to {MAX_REGIONS} boxes as [[x1, y1, x2, y2], ...], with x1 <= x2 and y1 <= y2."
    )
    try:
        corners = np.asarray(boxes, float)
    except (TypeError, ValueError) as error:
        raise UniterError(wanted) from error
    is_list = corners.shape[1:] == (4,) and 0 < len(corners) <= MAX_REGIONS
    if not (is_list and np.isfinite(corners).all() and (corners[:, :2] <= corners[:, 2:]).all()):
        raise UniterError(wanted)
    if corners.max() <= 1:
        raise UniterError("No box is larger than a pixel. Give pixels, not fractions.")
    if _lie_outside(corners, width, height):
        raise UniterError(f"A box lies outside its image, which is {width}x{height}. Correct it.")
    return _clipped(corners, width, height)


def _lie_outside(corners: np.ndarray, width: int, height: int) -> bool:
    return bool((corners[:, :2] > (width, height)).any() or (corners[:, 2:] < 0).any())


def _clipped(corners: np.ndarray, width: int, height: int) -> np.ndarray:
    size = np.array([width, height])
    # COCO has a few boxes without area, which would pool to zeros.
    starts = corners[:, :2].clip(0, size - 1)
    return np.hstack([starts / size, corners[:, 2:].clip(starts + 1, size) / size])


class SuppliedBoxes:
    """Each image's boxes in the file's order, in pixels of the upright image.

    Args:
        columns: a table's own headings, such as `{"image": "photo"}`.
    """

    def __init__(self, path: Path | str, columns: Mapping[str, str] | None = None) -> None:
        self.path = Path(path)
        self._boxes: dict[str, list[list[float]]] = {}
        self._sizes: dict[str, tuple[int, int]] = {}
        self._names: dict[str, str] = {}
        if self.path.suffix.lower() == ".json":
            self._read_coco()
        else:
            for number, row in read_table(self.path, (IMAGE, *CORNERS), columns):
                self._add(f"line {number}", str(row["image"]), (row[c.name] for c in CORNERS))
        if not any(max(box) > 1 for boxes in self._boxes.values() for box in boxes):
            raise UniterError(
                f"{self.path} has no box larger than a pixel. Give pixels, not fractions."
            )
        self.settings: dict[str, Any] = {"supplied": f"sha256:{sha256(self.path)}"}

    def match(self, keys: Sequence[str]) -> set[str]:
        """Tie the file's image names to `keys`, and return the keys that have boxes."""
        names = list(self._boxes)
        found: dict[str, str] = {}
        absent = []
        for name, row in zip(names, match_keys(pa.array(names), pa.array(keys)), strict=True):
            if row < 0:
                absent.append(name)
            elif found.setdefault(keys[row], name) != name:
                raise UniterError(
                    f"{self.path} names one image both {found[keys[row]]!r} and {name!r}. "
                    "Write them alike."
                )
        if not found:
            raise UniterError(
                f"{self.path} names none of the images: it has {names[0]!r}, and they are "
                f"named like {keys[0]!r}. Check that the two belong together."
            )
        if absent:
            message = "%s has boxes for %d images that were not given, such as %r."
            logger.warning(message, self.path, len(absent), absent[0])
        self._names = found
        return set(found)

    def normalised(self, key: str, width: int, height: int) -> np.ndarray:
        """The boxes [n, 4] of a matched image, clipped to it and divided by its size."""
        name = self._names[key]
        outside = _lie_outside(np.array(self._boxes[name]), width, height)
        if outside or self._sizes.get(name, (width, height)) != (width, height):
            raise UniterError(
                f"{self.path} has boxes for another size of {name}, which is {width}x{height}. "
                "Use the images that the boxes were drawn on."
            )
        return _clipped(np.array(self._boxes[name]), width, height)

    def _read_coco(self) -> None:
        coco = read_json(self.path)
        try:
            images = {image["id"]: image for image in coco["images"]}
            for number, annotation in enumerate(coco["annotations"]):
                image = images[annotation["image_id"]]
                x, y, width, height = annotation["bbox"]
                self._add(f"annotation {number}", image["file_name"], (x, y, x + width, y + height))
                self._sizes[image["file_name"]] = (image["width"], image["height"])
        except UniterError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise UniterError(
                f"{self.path} is not a COCO instances file ({error!r}). "
                "Give one, or a .csv, .tsv or .jsonl table with image, x1, y1, x2, y2."
            ) from error

    def _add(self, place: str, name: str, corners: Iterable[Any]) -> None:
        try:
            x1, y1, x2, y2 = map(float, corners)
            valid = -math.inf < x1 <= x2 < math.inf and -math.inf < y1 <= y2 < math.inf
        except (TypeError, ValueError):
            valid = False
        if not valid:
            raise UniterError(f"{self.path}, {place}: give numbers with x1 <= x2 and y1 <= y2.")
        boxes = self._boxes.setdefault(name, [])
        boxes.append([x1, y1, x2, y2])
        if len(boxes) > MAX_REGIONS:
            raise UniterError(f"{self.path}, {place}: give at most {MAX_REGIONS} boxes for {name}.")
