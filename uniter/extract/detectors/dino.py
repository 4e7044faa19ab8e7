"""No detection: DINOv2's (Oquab et al. 2023) features of the whole image and of a 3x3 grid."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import Dinov2Model

from uniter.extract.box_rule import BoxRule
from uniter.extract.detectors.base import WHOLE_IMAGE, Detections, Detector, beside, mean_pool
from uniter.extract.detectors.grid import BOXES
from uniter.extract.detectors.imagenet import standardize
from uniter.extract.pretrained import load_pretrained
from uniter.extract.runtime import Runtime
from uniter.extract.weights import identify


class Dino(Detector):
    """A region is the mean of its patches, and the whole image is the CLS state. It has no classes.

    Args:
        weights: a hub id, or a folder written by `save_pretrained`.
    """

    num_classes, num_proposals = 0, len(BOXES)

    def __init__(
        self,
        weights: Path | str = "facebook/dinov2-small",
        image_size: int = 224,
        runtime: Runtime | None = None,
    ) -> None:
        super().__init__(image_size, runtime)
        self.identity = {"name": "dino", "weights": identify(weights), "image_size": image_size}
        self.network = (
            load_pretrained(Dinov2Model, weights, "DINOv2").to(self.runtime.device).eval()
        )
        self.feature_size = self.network.config.hidden_size
        self.side_multiple = self.network.config.patch_size

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        return self.describe(pixels, [beside(pixels, BOXES[: rule.max_boxes])] * len(pixels))

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        with self.runtime.autocast():
            states = self.network(standardize(pixels)).last_hidden_state.float()
        maps = states[:, 1:].mT.unflatten(
            2, [side // self.side_multiple for side in pixels.shape[2:]]
        )
        found, whole_image = [], beside(pixels, WHOLE_IMAGE)
        for corners, whole, means in zip(boxes, states[:, 0], mean_pool(maps, boxes), strict=True):
            features = torch.where((corners == whole_image).all(1, keepdim=True), whole, means)
            found.append(Detections.at(corners, features, corners[:, :0]))
        return found
