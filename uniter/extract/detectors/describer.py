"""A describer is an image backbone that takes its boxes from a grid or from another detector."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.extract.box_rule import BoxRule
from uniter.extract.detectors import build_detector
from uniter.extract.detectors.base import WHOLE_IMAGE, Detector, GridProposer, Resized, Runtime
from uniter.extract.detectors.weights import identify

PROPOSERS = ("grid", "detr", "detectron2", "visual-genome")


class Describer(Detector):
    """A describer sees a photo squashed to a square. Its first region is the whole image.

    Args:
        proposer: a name in `PROPOSERS`, or the arguments of `build_detector` for one. It sees the
            photo at the size and in the proportions that suit it.
    """

    name: str
    proposer, num_proposals = GridProposer(), GridProposer.num_proposals
    box_detector: Detector | None = None

    def __init__(
        self,
        weights: Path | str,
        image_size: int,
        runtime: Runtime | None,
        proposer: str | dict[str, Any],
    ) -> None:
        super().__init__(image_size, runtime)
        self.identity = {"name": self.name, "weights": identify(weights), "image_size": image_size}
        options = {"name": proposer} if isinstance(proposer, str) else proposer
        if (name := options.get("name")) not in PROPOSERS:
            raise UniterError(f"There is no proposer {name!r}. Choose from {', '.join(PROPOSERS)}.")
        if name != "grid":
            self.box_detector = build_detector(**options, runtime=self.runtime)
            self.num_proposals = self.box_detector.num_proposals
            self.identity["proposer"] = self.box_detector.identity
        elif len(options) > 1:
            raise UniterError("The proposer grid takes no --weights or --config. Leave them out.")

    def resize(self, image: Image.Image) -> Resized:
        size = self.image_size, self.image_size
        square = torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR)))
        if self.box_detector:
            return self.box_detector.resize(image)._replace(square=square)
        return Resized(square, *image.size, square)

    def __call__(
        self, images: Sequence[Resized], boxes: BoxRule | Sequence[np.ndarray]
    ) -> list[Regions]:
        squares = [image._replace(pixels=image.square) for image in images]  # type: ignore[arg-type]
        if not (self.box_detector and isinstance(boxes, BoxRule)):
            return super().__call__(squares, boxes)
        found = [_whole_image_first(image, boxes) for image in self.box_detector(images, boxes)]
        described = super().__call__(squares, [corners for corners, _ in found])
        return [
            replace(regions, confidences=confidences)
            for regions, (_, confidences) in zip(described, found, strict=True)
        ]


def _whole_image_first(regions: Regions, rule: BoxRule) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes [n, 4] and confidences [n] of `regions`, led by the whole image."""
    has_whole_image = tuple(regions.boxes[0]) == WHOLE_IMAGE  # as DETR's have
    others = slice(1, None) if has_whole_image else slice(rule.max_boxes - 1)
    return (
        np.insert(regions.boxes[others], 0, WHOLE_IMAGE, axis=0),
        np.insert(regions.confidences[others], 0, 1),
    )
