"""What the detectors share whose features come from an ImageNet ResNet-50."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models import ResNet, resnet50

from uniter.extract.detectors.base import Detections, Detector, beside
from uniter.extract.runtime import Runtime
from uniter.extract.weights import identify, load_weights, read_weights

WEIGHTS = "timm/resnet50.a1_in1k"
PIXEL_MEAN = [123.675, 116.28, 103.53]
PIXEL_STD = [58.395, 57.12, 57.375]


class ImageNetDetector(Detector):
    """Soft labels are the ImageNet classifier's, behind a background column of zeros.

    Args:
        weights: a hub id or file, with the tensor names of torchvision and timm.
    """

    name: str
    default_image_size: int
    feature_size = 2048
    num_classes = 1001
    side_multiple = 32

    def __init__(
        self,
        weights: Path | str = WEIGHTS,
        image_size: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        super().__init__(self.default_image_size if image_size is None else image_size, runtime)
        self.identity = {
            "name": self.name,
            "weights": identify(weights),
            "image_size": self.image_size,
        }
        with torch.device("meta"):  # random weights would take longer than reading the real ones
            resnet = resnet50()
        load_weights(resnet.to_empty(device="cpu"), read_weights(weights), weights)
        self.classifier = resnet.fc.to(self.runtime.device)
        self.build(resnet)

    @abstractmethod
    def build(self, resnet: ResNet) -> None:
        """Take the layers that `pool` needs."""

    @abstractmethod
    def pool(self, pixels: Tensor, boxes: Sequence[Tensor]) -> Iterable[Tensor]:
        """Each image's features [n, 2048], in float32. Arguments are those of `describe`."""

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        return [
            Detections.at(corners, features, F.pad(self.classifier(features).softmax(-1), (1, 0)))
            for features, corners in zip(self.pool(pixels, boxes), boxes, strict=True)
        ]


def standardize(pixels: Tensor) -> Tensor:
    """Scale `pixels` [batch, 3, h, w] as torchvision does, whose `normalize` waits for a GPU."""
    mean, std = beside(pixels, [PIXEL_MEAN, PIXEL_STD])[..., None, None]
    return (pixels - mean) / std
