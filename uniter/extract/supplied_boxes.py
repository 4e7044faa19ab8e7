"""A user can supply boxes, in a COCO instances file or a table with a row for each box."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from uniter.data.annotations import CocoImages, Flaws, is_coco, name_and_size, read_array
from uniter.data.image_keys import match_keys
from uniter.data.store.format import MAX_REGIONS
from uniter.data.tables import Column, Row, open_table
from uniter.errors import UniterError
from uniter.extract.decode import decode_reduced
from uniter.extract.loop import map_ahead
from uniter.extract.sources import SourceFile
from uniter.files import sha256

logger = logging.getLogger(__name__)

IMAGE = Column("image", ("file_name", "file", "image_path", "image_id"))
CORNERS = (
    Column("x1", ("xmin", "left")),
    Column("y1", ("ymin", "top")),
    Column("x2", ("xmax", "right")),
    Column("y2", ("ymax", "bottom")),
)
# How many photos `check_sample` reads, and how many of them may have boxes outside by chance.
SAMPLE_SIZE, MAX_MISFITS, MAX_MISFIT_SHARE = 32, 2, 0.25


def normalise_boxes(boxes: ArrayLike, width: int, height: int) -> np.ndarray:
    """Check one image's boxes [n, 4] in pixels, clip them to it and divide them by its size."""
    remedy = (
        f"Give 1 to {MAX_REGIONS} boxes as [[x1, y1, x2, y2], ...], with x1 <= x2 and y1 <= y2."
    )
    try:
        corners = np.asarray(boxes, float)
    except (TypeError, ValueError) as error:
        raise UniterError(remedy) from error
    is_list = corners.shape[1:] == (4,) and 0 < len(corners) <= MAX_REGIONS
    if not (is_list and np.isfinite(corners).all() and (corners[:, :2] <= corners[:, 2:]).all()):
        raise UniterError(remedy)
    if corners.max() <= 1:
        raise UniterError("No box is larger than a pixel. Give pixels, not fractions.")
    if _lie_outside(corners, width, height).all():
        raise UniterError(
            f"Every box lies outside its image, which is {width}x{height}. Correct it."
        )
    return _clip(corners, "the image", width, height)


def _lie_outside(corners: np.ndarray, width: int, height: int) -> np.ndarray:
    return (corners[:, :2] > (width, height)).any(1) | (corners[:, 2:] < 0).any(1)


def _clip(corners: np.ndarray, name: str, width: int, height: int) -> np.ndarray:
    """Clip boxes to their image and divide them by its size. Warn of those that lie outside."""
    if len(outside := corners[_lie_outside(corners, width, height)]):
        message = "%d of the %d boxes of %s (%dx%d) lie outside it and are clipped to its edge: %s"
        logger.warning(
            message, len(outside), len(corners), name, width, height, outside[0].tolist()
        )
    size = np.array([width, height])
    # COCO has a few boxes without area, which would pool to zeros.
    starts = corners[:, :2].clip(0, size - 1)
    return np.hstack([starts / size, corners[:, 2:].clip(starts + 1, size) / size])


class SuppliedBoxes:
    """The boxes that a file gives each image, in its order and in pixels of the upright image.

    Args:
        columns: a table's own headings, such as `{"image": "photo"}`.
        encoding: of a text table without a byte order mark.
    """

    def __init__(
        self, path: Path | str, columns: Mapping[str, str] | None = None, encoding: str = "utf-8"
    ) -> None:
        self.path = Path(path)
        self._boxes: dict[str, list[list[float]]] = {}
        self._sizes: dict[str, tuple[int, int]] = {}
        self._names: dict[str, str] = {}
        self._outside: dict[str, int] = {}
        self._flawed = 0
        if is_coco(self.path):
            self._read_coco()
        else:
            for row in open_table(self.path, encoding).rows((IMAGE, *CORNERS), columns):
                self._add(row, row.single("image"), [row.number(c.name) for c in CORNERS])
        if not any(max(box) > 1 for boxes in self._boxes.values() for box in boxes):
            raise UniterError(
                f"{self.path} has no box larger than a pixel. Give pixels, not fractions."
            )
        self.settings = {"supplied": f"sha256:{sha256(self.path)}"}

    def match(self, keys: Sequence[str]) -> set[str]:
        """Tie the file's image names to `keys`, and return the keys that have boxes."""
        names = list(self._boxes)
        matched: dict[str, str] = {}
        absent = []
        for name, row in zip(names, match_keys(pa.array(names), pa.array(keys)), strict=True):
            if row < 0:
                absent.append(name)
            elif matched.setdefault(keys[row], name) != name:
                raise UniterError(
                    f"{self.path} names one image both {matched[keys[row]]!r} and {name!r}. "
                    "Write them alike."
                )
        if not matched:
            raise UniterError(
                f"{self.path} names none of the images: it has {names[0]!r}, and they are "
                f"named like {keys[0]!r}. Check that the two belong together."
            )
        if absent:
            message = "%s has boxes for %d images that were not given, such as %r."
            logger.warning(message, self.path, len(absent), absent[0])
        self._names = matched
        return set(matched)

    def check_sample(self, files: Sequence[SourceFile]) -> None:
        """Refuse boxes that were drawn on photos of another size, judging by a few of `files`.

        One photo cannot tell a stray box from that, nor do all boxes of another size lie outside.
        """
        matched = [file for file in files if file.key in self._names]
        sample = matched[:: -(-len(matched) // SAMPLE_SIZE)]
        futures = map_ahead(lambda file: decode_reduced(file.read()).size, sample)
        sizes = {file.key: future.result() for file, future in futures if not future.exception()}
        misfits = {key: self._misfit_boxes(key, *size) for key, size in sizes.items()}
        keys = [key for key, boxes in misfits.items() if boxes.any()]
        are_many = len(keys) > max(MAX_MISFITS, MAX_MISFIT_SHARE * len(sizes))
        if keys and (are_many or all(boxes.all() for boxes in misfits.values())):
            raise self._other_size(keys[0], *sizes[keys[0]])

    def normalised(self, key: str, width: int, height: int) -> np.ndarray:
        """Return the boxes [n, 4] of a matched image, clipped to it and divided by its size.

        A box that lies outside is kept, because texts such as VCR's refer to boxes by number.
        """
        if (misfits := self._misfit_boxes(key, width, height)).all():
            raise self._other_size(key, width, height)
        self._outside[key] = int(misfits.sum())
        return _clip(np.array(self._boxes[self._names[key]]), key, width, height)

    def summary(self) -> str:
        """Say what became of the file's boxes so far."""
        read = sum(map(len, self._boxes.values()))
        matched = sum(len(self._boxes[name]) for name in self._names.values())
        counts = {
            "left out as flawed": self._flawed,
            "of images that were not given": read - matched,
            "outside their image and clipped to its edge": sum(self._outside.values()),
        }
        rest = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
        return f"Boxes: {read + self._flawed:,} read{rest}."

    def _misfit_boxes(self, key: str, width: int, height: int) -> np.ndarray:
        """Return a mask [n] of the boxes that lie outside, or were drawn on another size."""
        name = self._names[key]
        is_other_size = self._sizes.get(name, (width, height)) != (width, height)
        return _lie_outside(np.array(self._boxes[name]), width, height) | is_other_size

    def _other_size(self, key: str, width: int, height: int) -> UniterError:
        return UniterError(
            f"{self.path} has boxes for another size of {self._names[key]}, which is "
            f"{width}x{height}. Use the images that the boxes were drawn on."
        )

    def _read_coco(self) -> None:
        images, flaws = CocoImages(self.path, name_and_size), Flaws(self.path)
        for annotation in read_array(self.path, "annotations"):
            with flaws:
                name, size = images.of(annotation)
                x, y, width, height = annotation.numbers("bbox", 4)
                self._add(annotation, name, [x, y, x + width, y + height])
                self._sizes[name] = size
        self._flawed = flaws.report()

    def _add(self, row: Row, name: str, corners: list[float]) -> None:
        x1, y1, x2, y2 = corners
        if x1 > x2 or y1 > y2:
            raise row.error("give numbers with x1 <= x2 and y1 <= y2.")
        if len(boxes := self._boxes.setdefault(name, [])) == MAX_REGIONS:
            raise row.error(f"give at most {MAX_REGIONS} boxes for {name}.")
        boxes.append(corners)
