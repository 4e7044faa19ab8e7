"""DINOv2 (Oquab et al. 2023) describes the whole image and the cells of a grid."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import Dinov2Model

from uniter.extract.detectors.base import (
    WHOLE_IMAGE,
    Detections,
    GridProposer,
    PretrainedDetector,
    mean_pool,
    on_device_of,
    standardize,
)
from uniter.extract.detectors.weights import load_pretrained


class Dino(PretrainedDetector):
    """A region is the mean of its patches, and the whole image is the CLS state.

    Its weights are a hub id or a saved folder. It has no classes.
    """

    name, default_weights, default_image_size = "dino", "facebook/dinov2-small", 224
    proposer, num_proposals = GridProposer(), GridProposer.num_proposals
    num_classes = 0

    def load(self, weights: Path | str) -> None:
        network = load_pretrained(Dinov2Model, weights, "DINOv2")
        self.network = network.to(self.runtime.device).eval()
        self.feature_size = network.config.hidden_size
        self.side_multiple = network.config.patch_size

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        with self.runtime.autocast():
            states = self.network(standardize(pixels)).last_hidden_state.float()
        patches = [side // self.side_multiple for side in pixels.shape[2:]]
        pooled = mean_pool(states[:, 1:].mT.unflatten(2, patches), boxes)
        detections, whole_image = [], on_device_of(pixels, WHOLE_IMAGE)
        for corners, cls, means in zip(boxes, states[:, 0], pooled, strict=True):
            features = torch.where((corners == whole_image).all(1, keepdim=True), cls, means)
            detections.append(Detections.at(corners, features, soft_labels=corners[:, :0]))
        return detections
