"""An explanation's photos side by side, and the light that each word throws on them."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from uniter.inference.explain.explanation import Explanation

LONG_SIDE = 1200  # pixels
GAP = 0.03  # of the height
SHADE_SIDE = 300  # pixels
SHADE_COLOUR, DARKEST = (10, 14, 28), 0.7


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Scene:
    """
    Attributes:
        image: a new one, so that no photo's metadata reaches a picture.
        corners: [N, 4], the regions in its pixels.
    """

    def __init__(self, explanation: Explanation) -> None:
        photos = explanation.photos
        aspects = np.array([photo.width / photo.height for photo in photos])
        height = max(round(LONG_SIDE / max(aspects.sum(), 1)), 1)
        widths = (aspects * LONG_SIDE / max(aspects.sum(), 1)).round().clip(min=1).astype(int)
        lefts = np.cumsum(widths) - widths + round(GAP * height) * np.arange(len(photos))
        self.image = Image.new("RGB", (int(lefts[-1] + widths[-1]), height), "white")
        for photo, left, width in zip(photos, lefts.tolist(), widths.tolist(), strict=True):
            self.image.paste(photo.resize((width, height), reducing_gap=3), (left, 0))
        self.corners = explanation.boxes.clip(0, 1)
        owners = explanation.owners[:, None]
        self.corners[:, 0::2] = self.corners[:, 0::2] * widths[owners] + lefts[owners]
        self.corners[:, 1::2] *= height
        self.boxes = [Box(x, y, x2 - x, y2 - y) for x, y, x2, y2 in self.corners.tolist()]
        self._rows, self._columns = self._coverage(1), self._coverage(0)

    def shade(self, shares: np.ndarray) -> Image.Image:
        """To lay over the image. A place is lit by the `shares` [N] of the regions that hold it."""
        light = (self._rows.T * shares) @ self._columns
        light /= max(light.max(), 1e-12)
        shade = Image.new("RGB", light.shape[::-1], SHADE_COLOUR)
        shade.putalpha(Image.fromarray((255 * DARKEST * (1 - light)).round().astype(np.uint8)))
        return shade

    def _edges(self, axis: int) -> np.ndarray:
        size = self.image.size[axis]
        return np.linspace(0, size, -(-size * SHADE_SIDE // max(self.image.size)) + 1)

    def _coverage(self, axis: int) -> np.ndarray:
        """[N, cells]: how much of each of the shade's rows or columns a region spans."""
        low, high = self.corners[:, axis, None], self.corners[:, axis + 2, None]
        return np.diff(self._edges(axis).clip(low, high))
