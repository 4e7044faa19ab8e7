"""An ImageNet ResNet-50 describes regions, from its last feature map or as a C4 box head."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import ResNet, resnet50

from uniter.extract.detectors.base import (
    PIXEL_MEAN,
    PIXEL_STD,
    Detections,
    GridProposer,
    PretrainedDetector,
    Proposer,
    mean_pool,
    standardize,
)
from uniter.extract.detectors.rcnn import Rcnn
from uniter.extract.detectors.weights import load_weights, read_weights

# detectron2's defaults are a ResNet-50 C4.
C4_CONFIG = {
    "INPUT.FORMAT": "RGB",
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "MODEL.PIXEL_MEAN": PIXEL_MEAN,
    "MODEL.PIXEL_STD": PIXEL_STD,
}
# From torchvision's tensor names to detectron2's, in this order.
C4_RENAMES = {
    r"bn(\d)": r"conv\1.norm",
    r"downsample\.0": "shortcut",
    r"downsample\.1": "shortcut.norm",
    r"^conv1": "backbone.stem.conv1",
    r"^layer1": "backbone.res2",
    r"^layer2": "backbone.res3",
    r"^layer3": "backbone.res4",
    r"^layer4": "roi_heads.res5",
}


class ResNetDetector(PretrainedDetector):
    """Soft labels are the ImageNet classifier's, behind a background column of zeros.

    Its weights are a hub id or a file, with the tensor names of torchvision and timm.
    """

    default_weights = "timm/resnet50.a1_in1k"
    feature_size, num_classes, side_multiple = 2048, 1001, 32

    def load(self, weights: Path | str) -> None:
        with torch.device("meta"):  # random weights would take longer than reading the real ones
            resnet = resnet50()
        load_weights(resnet.to_empty(device="cpu"), read_weights(weights), weights)
        self.classifier = resnet.fc.to(self.runtime.device)
        self.build(resnet)

    @abstractmethod
    def build(self, resnet: ResNet) -> None:
        """Take the layers that `pool` needs."""

    @abstractmethod
    def pool(self, pixels: Tensor, boxes: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return each image's features [n, 2048] in float32, for the arguments of `describe`."""

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        return [
            Detections.at(corners, features, F.pad(self.classifier(features).softmax(-1), (1, 0)))
            for features, corners in zip(self.pool(pixels, boxes), boxes, strict=True)
        ]


class Grid(ResNetDetector):
    """The network runs once per image, and a grid cell is the mean of its part of the last map."""

    name, default_image_size = "grid", 224
    proposer, num_proposals = GridProposer(), GridProposer.num_proposals

    def build(self, resnet: ResNet) -> None:
        *convolutions, _pool, _classifier = resnet.children()
        self.backbone = self.runtime.tune(nn.Sequential(*convolutions))

    def pool(self, pixels: Tensor, boxes: Sequence[Tensor]) -> Sequence[Tensor]:
        with self.runtime.autocast():
            maps = self.backbone(standardize(pixels))
        return mean_pool(maps, boxes)


class Detectron2ImageNet(ResNetDetector):
    """The network's last stage runs on each of DETR's boxes, in a detectron2 C4 model."""

    name, default_image_size = "detectron2-imagenet", 480
    num_proposals = 101  # DETR's queries and the whole image

    @cached_property
    def proposer(self) -> Proposer:  # type: ignore[override]
        """Load DETR on first use, since supplied boxes do without it."""
        from uniter.extract.detectors.detr import Detr

        return Detr(runtime=self.runtime)

    def build(self, resnet: ResNet) -> None:
        weights = {_c4_name(name): values for name, values in resnet.state_dict().items()}
        self.rcnn = Rcnn(C4_CONFIG)
        self.rcnn.load("features-only", self.runtime, weights, "ResNet-50", unused=("fc.",))

    def pool(self, pixels: Tensor, boxes: Sequence[Tensor]) -> Sequence[Tensor]:
        return [features for _, features in self.rcnn(pixels, boxes)]


def _c4_name(name: str) -> str:
    for pattern, replacement in C4_RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
