"""The arrays that the original UNITER keeps for an image, and which of their rows it uses."""

import io
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.npyio import NpzFile

from uniter.data.store import Regions
from uniter.errors import UniterError

ARRAYS = ("features", "norm_bb", "conf", "soft_labels")

# The beginnings of the keys whose boxes the detector was given, and did not rank.
_GIVEN_BOXES = {
    "vcr_gt_": "true",
    "visual_grounding_coco_gt_": "true",
    "visual_grounding_det_coco_": "detected by MAttNet",
}


@dataclass(frozen=True)
class Cut:
    """Keep as many of the first rows as have a confidence above `threshold`, within bounds."""

    max_boxes: int = 100
    min_boxes: int = 10
    threshold: float | None = 0.2

    @classmethod
    def first(cls, count: int) -> Self:
        return cls(count, min_boxes=1, threshold=None)

    @classmethod
    def usual(cls, key: str) -> Self:
        return cls.first(100) if key.startswith(tuple(_GIVEN_BOXES)) else cls()

    def count(self, arrays: Mapping[str, np.ndarray]) -> int:
        if self.threshold is None:
            return self.max_boxes
        confident = int((arrays["conf"] > self.threshold).sum())
        return min(self.max_boxes, max(self.min_boxes, confident))

    def settings(self, key: str) -> dict[str, Any]:
        origins = (origin for start, origin in _GIVEN_BOXES.items() if key.startswith(start))
        return {"boxes": next(origins, "detected")} | asdict(self)


def read_npz(content: bytes) -> dict[str, np.ndarray]:
    with NpzFile(io.BytesIO(content), allow_pickle=False) as arrays:
        return {name: arrays[name] for name in ARRAYS if name in arrays}


def first_regions(arrays: Mapping[str, np.ndarray], count: int) -> Regions:
    if len({len(array) for array in arrays.values()}) > 1:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise UniterError(f"its arrays differ in length: {shapes}. Extract the image again.")
    kept = {name: array[:count] for name, array in arrays.items()}
    boxes = kept["norm_bb"][:, :4]
    if (boxes > 2).any():
        raise UniterError("norm_bb is in pixels. Divide it by the image's width and height.")
    confidences = kept.get("conf", np.ones(len(boxes))).ravel()
    return Regions(kept["features"], boxes, confidences, kept.get("soft_labels"))
