"""How much boxes overlap."""

import numpy as np


def iou(boxes: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Intersection over union of [n, 4] with [4], all as x, y, width and height in pixels.

    This follows RefCOCO's scorer, which counts inclusive pixels, and so gives 0 to an overlap that
    is one pixel wide or less.
    """
    start = np.maximum(boxes[:, :2], other[:2])
    sides = np.minimum(boxes[:, :2] + boxes[:, 2:], other[:2] + other[2:]) - start
    shared = np.where((sides > 1).all(1), sides.prod(1), 0)
    return shared / np.maximum(boxes[:, 2:].prod(1) + other[2:].prod() - shared, 1e-9)
