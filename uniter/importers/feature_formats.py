"""Reads ready features: the original UNITER's img_db and npz files, and bottom-up TSV files."""

import base64
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np
from numpy.lib.npyio import NpzFile

from uniter.data.store import Regions
from uniter.data.text_files import open_source
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.importers.databases import DATA_FILE, open_database

ARRAYS = ("features", "norm_bb", "conf", "soft_labels")

# The beginnings of the keys whose boxes the detector was given, and did not rank.
_SUPPLIED_BOXES = {
    "vcr_gt_": "true",
    "visual_grounding_coco_gt_": "true",
    "visual_grounding_det_coco_": "detected by MAttNet",
}
_COMPRESSED = "_compressed"

_TEN = "id height width objects_id objects_conf attrs_id attrs_conf num_boxes boxes features"
_TSV_LAYOUTS = {
    6: "id width height num_boxes boxes features".split(),
    10: _TEN.split(),
    13: f"{_TEN} cls_prob attrs classes".split(),
}
_OVERHANG = 0.02  # annotated boxes can stick out of their image a little


class EncodedImage(NamedTuple):
    """An image that is not decoded yet, so that a flaw in it does not end its source.

    Attributes:
        place: its file and its line or key, for messages.
        settings: where its boxes came from, for the manifest.
    """

    key: str
    place: str
    settings: dict[str, Any]
    decode: Callable[[], Regions]


# The images of an open file or folder, and their number, or 0 if that is not known.
Source = tuple[Iterator[EncodedImage], int]


@dataclass(frozen=True)
class BoxLimits:
    """The rule by which the original keeps as many boxes as lie above `threshold`, in bounds."""

    max_boxes: int = 100
    min_boxes: int = 10
    threshold: float | None = 0.2

    @classmethod
    def first(cls, count: int) -> Self:
        return cls(count, min_boxes=1, threshold=None)

    @classmethod
    def usual(cls, key: str) -> Self:
        return cls.first(100) if key.startswith(tuple(_SUPPLIED_BOXES)) else cls()

    def count(self, arrays: Mapping[str, np.ndarray]) -> int:
        if self.threshold is None:
            return self.max_boxes
        confident = int((arrays["conf"] > self.threshold).sum())
        return min(self.max_boxes, max(self.min_boxes, confident))

    def settings(self, key: str) -> dict[str, Any]:
        origins = (origin for start, origin in _SUPPLIED_BOXES.items() if key.startswith(start))
        return {"boxes": next(origins, "detected")} | asdict(self)


@contextmanager
def open_npz(folder: Path) -> Iterator[Source]:
    """Open a folder of the original UNITER's extractor, with one npz file for each image."""

    def image(file: Path) -> EncodedImage:
        limits = BoxLimits.usual(file.name)

        def decode() -> Regions:
            try:
                arrays = _read_npz(file.read_bytes())
            except OSError as error:
                raise UniterError(f"{error.strerror or error}. Copy it again.") from error
            return _first_regions(arrays, limits.count(arrays))

        return EncodedImage(file.name, str(file), limits.settings(file.name), decode)

    # Archives from macOS have a hidden ._NAME beside each file.
    if not (files := sorted(folder.glob("[!.]*.npz"))):
        raise UniterError(f"There are no npz files in {folder}. Give the folder that holds them.")
    yield map(image, files), len(files)


@contextmanager
def open_img_db(path: Path) -> Iterator[Source]:
    """Open an LMDB of arrays, whose name says how they are encoded and how many rows count."""
    folder = _database_in(path)
    named_limits, counts = _named_limits(folder), _stated_counts(folder)
    compressed = folder.name.endswith(_COMPRESSED)

    def image(key: str, value: bytes) -> EncodedImage:
        limits = named_limits or BoxLimits.usual(key)

        def decode() -> Regions:
            arrays = _read_npz(value) if compressed else _unpack(value)
            return _first_regions(arrays, counts.get(key) or limits.count(arrays))

        return EncodedImage(key, f"{folder}, key {key!r}", limits.settings(key), decode)

    with open_database(folder) as (total, records):
        yield (image(key, value) for key, value in records if key != "__keys__"), total - 1


def _database_in(path: Path) -> Path:
    if (path / DATA_FILE).is_file():
        return path.absolute()
    folders = sorted(file.parent for file in path.glob(f"*/{DATA_FILE}"))
    if not folders:
        raise UniterError(f"{path} holds no LMDB. Give an img_db's folder, such as img_db/vg.")
    if len({folder.name.removesuffix(_COMPRESSED) for folder in folders}) > 1:
        names = ", ".join(folder.name for folder in folders)
        raise UniterError(f"{path} holds several databases. Give one of them: {names}.")
    return folders[0]


def _named_limits(folder: Path) -> BoxLimits | None:
    name = folder.name.removesuffix(_COMPRESSED)
    if match := re.fullmatch(r"feat_th(\d\.\d+)_max(\d+)_min(\d+)", name):
        return BoxLimits(
            threshold=float(match[1]), max_boxes=int(match[2]), min_boxes=int(match[3])
        )
    if match := re.fullmatch(r"feat_numbb(\d+)", name):
        return BoxLimits.first(int(match[1]))
    if name == "all":
        return None
    raise UniterError(
        f"{folder} is not named like an img_db: feat_th0.2_max100_min10, feat_numbb100 or all, "
        f"with or without {_COMPRESSED}. Restore its name; or, for text, use the format txt-db."
    )


def _stated_counts(folder: Path) -> dict[str, int]:
    """Read the original's box counts, made before it rounded the confidences to float16."""
    rule = folder.name.removesuffix(_COMPRESSED).removeprefix("feat_")
    file = folder.with_name(f"nbb_{rule}.json")
    return read_json(file) if file.is_file() else {}


def _unpack(value: bytes) -> dict[str, np.ndarray]:
    """Decode what msgpack-numpy wrote. That library would unpickle object arrays."""
    return {
        name.decode(): np.frombuffer(array[b"data"], array[b"type"]).reshape(array[b"shape"])
        for name, array in msgpack.unpackb(value, raw=True).items()
        if name.decode() in ARRAYS
    }


def _read_npz(content: bytes) -> dict[str, np.ndarray]:
    with NpzFile(io.BytesIO(content), allow_pickle=False) as arrays:
        return {name: arrays[name] for name in ARRAYS if name in arrays}


def _first_regions(arrays: Mapping[str, np.ndarray], count: int) -> Regions:
    if len({len(array) for array in arrays.values()}) > 1:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise UniterError(f"its arrays differ in length: {shapes}. Extract the image again.")
    kept = {name: array[:count] for name, array in arrays.items()}
    boxes = kept["norm_bb"][:, :4]
    if (boxes > 2).any():
        raise UniterError("norm_bb is in pixels. Divide it by the image's width and height.")
    confidences = kept.get("conf", np.ones(len(boxes))).ravel()
    return Regions(kept["features"], boxes, confidences, kept.get("soft_labels"))


@contextmanager
def open_tsv(path: Path) -> Iterator[Source]:
    """Open a TSV file of bottom-up attention, LXMERT or VOLTA, with an image on each line."""

    def image(number: int, line: str) -> EncodedImage:
        key, settings = line.partition("\t")[0].strip(), {"boxes": "as in the TSV"}
        return EncodedImage(key, f"{path}, line {number}", settings, partial(_decode_line, line))

    # Not through `read_lines`: a line with 100 boxes is longer than it allows.
    with open_source(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        yield (image(number, line) for number, line in enumerate(file, 1) if not line.isspace()), 0


def _decode_line(line: str) -> Regions:
    cells = line.rstrip().split("\t")
    if len(cells) not in _TSV_LAYOUTS:
        raise UniterError(
            f"it has {len(cells)} columns, not 6, 10 or 13. Check the format, or copy it again."
        )
    row = dict(zip(_TSV_LAYOUTS[len(cells)], cells, strict=True))
    width, height, count = (int(row[name]) for name in ("width", "height", "num_boxes"))

    def array(name: str, *shape: int) -> np.ndarray:
        values = base64.b64decode(row[name], validate=True)
        return np.frombuffer(values, "<f4").reshape(count, *shape)

    boxes, size = array("boxes", 4), np.array([width, height] * 2)
    if size.min() < 1 or (boxes > size * (1 + _OVERHANG)).any():
        raise UniterError(
            f"its boxes reach x={boxes[:, 2].max():.0f} and y={boxes[:, 3].max():.0f}, in an image "
            f"{width} wide and {height} high. With {len(cells)} columns, the {list(row)[1]} comes "
            "first. Correct the sizes."
        )
    return Regions(
        features=array("features", -1),
        boxes=boxes / size,
        confidences=array("objects_conf") if "objects_conf" in row else np.ones(count),
        soft_labels=array("cls_prob", -1) if "cls_prob" in row else None,
        width=width,
        height=height,
    )


FEATURE_FORMATS = {"img-db": open_img_db, "npz": open_npz, "bottom-up-tsv": open_tsv}
