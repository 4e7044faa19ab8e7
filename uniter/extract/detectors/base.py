"""What every detector does, and the steps they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from pydantic import JsonValue
from torch import Tensor
from torchvision.ops import roi_align

from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.extract.box_rule import BoxRule
from uniter.extract.runtime import Runtime

# One cell of a ResNet's last feature map.
MIN_SIDE = 32
WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)


class Resized(NamedTuple):
    """`pixels` [h, w, 3] as a detector wants them, and the image's size before."""

    pixels: Tensor
    width: int
    height: int


class Detections(NamedTuple):
    """One image's arrays, as in `Regions`, on the device."""

    features: Tensor
    boxes: Tensor
    confidences: Tensor
    soft_labels: Tensor

    @classmethod
    def at(cls, boxes: Tensor, features: Tensor, soft_labels: Tensor) -> Self:
        """Boxes that were not chosen by confidence count as certain."""
        return cls(features, boxes, boxes.new_ones(len(boxes)), soft_labels)

    def kept_by(self, rule: BoxRule) -> "Detections":
        rows = rule.keep(self.confidences)
        return Detections(*(array[rows] for array in self))

    def to_regions(self, image: Resized) -> Regions:
        features, boxes, confidences, soft_labels = (array.cpu().numpy() for array in self)
        classes = soft_labels if soft_labels.size else None
        return Regions(features, boxes, confidences, classes, image.width, image.height)


class Detector(ABC):
    """Turns images into regions. A subclass sets the attributes and writes two methods.

    Attributes:
        identity: what decides the meaning of a feature, as arguments of `build_detector`.
        num_classes: soft-label columns, the background first.
        num_proposals: the most boxes that it can find in an image.
        long_side_ratio: an image's long side is at most `image_size` times this.
        side_multiple: sides are rounded to a multiple of this, so more images share a batch.
    """

    identity: dict[str, JsonValue]
    feature_size: int
    num_classes: int
    num_proposals: int
    long_side_ratio: float = 5 / 3
    side_multiple: int = 1

    def __init__(self, image_size: int, runtime: Runtime | None = None) -> None:
        if image_size < MIN_SIDE:
            raise UniterError(f"The image size {image_size} is too small. Give {MIN_SIDE} or more.")
        self.image_size, self.runtime = image_size, runtime or Runtime()

    @abstractmethod
    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        """Find and describe the regions of `pixels` [batch, 3, h, w], RGB from 0 to 255."""

    @abstractmethod
    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        """Describe each image's normalised `boxes` [n, 4], in order and with confidence 1."""

    def resize(self, image: Image.Image) -> Resized:
        """Scale an image from `decode_image` so that its short side is `image_size`."""
        scale = self.image_size * min(1 / min(image.size), self.long_side_ratio / max(image.size))
        width, height = (
            max(MIN_SIDE, int(side * scale / self.side_multiple + 0.5) * self.side_multiple)
            for side in image.size
        )
        pixels = np.array(image.resize((width, height), Image.Resampling.BILINEAR))
        return Resized(torch.from_numpy(pixels), *image.size)

    @torch.inference_mode()
    def __call__(
        self, images: Sequence[Resized], boxes: BoxRule | Sequence[np.ndarray]
    ) -> list[Regions]:
        """The regions of images of one shape: found by a rule, or at their normalised boxes.

        Nothing is padded, as that would change the features near an image's border.
        """
        device = self.runtime.device
        pixels = torch.stack([image.pixels for image in images]).to(device)
        pixels = pixels.permute(0, 3, 1, 2).float()
        if isinstance(boxes, BoxRule):
            found = self.detect(pixels, boxes)
        else:
            found = self.describe(pixels, [pixels.new_tensor(own) for own in boxes])
        return [own.to_regions(image) for own, image in zip(found, images, strict=True)]


def with_confidences(found: list[Detections], confidences: Sequence[Tensor]) -> list[Detections]:
    return [own._replace(confidences=new) for own, new in zip(found, confidences, strict=True)]


def extent(pixels: Tensor) -> Tensor:
    """Width, height, width, height of `pixels` [..., h, w]: the scale of a normalised box."""
    height, width = pixels.shape[-2:]
    return pixels.new_tensor([width, height, width, height], dtype=torch.float32)


def mean_pool(maps: Tensor, boxes: Sequence[Tensor]) -> Sequence[Tensor]:
    """For each image, the mean [n, channels] of `maps` within its normalised boxes [n, 4]."""
    scale = extent(maps)
    pooled = roi_align(maps.float(), [own * scale for own in boxes], 1, aligned=True)
    return pooled.flatten(1).split([len(own) for own in boxes])
