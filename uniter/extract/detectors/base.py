"""What every detector does, and the steps they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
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
# Five times what detectors are trained at. There, one image's activations take gigabytes.
MAX_IMAGE_SIZE = 4096
WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc")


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
        check_image_size(image_size)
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
        try:
            pixels = torch.stack([image.pixels for image in images]).to(self.runtime.device)
            pixels = pixels.permute(0, 3, 1, 2).float()
            if isinstance(boxes, BoxRule):
                found = self.detect(pixels, boxes)
            else:
                found = self.describe(pixels, [beside(pixels, corners) for corners in boxes])
        except (RuntimeError, UniterError) as error:
            # On a CPU, and from detectron2's process, only the words tell.
            if not any(words in str(error) for words in OUT_OF_MEMORY):
                raise
            height, width, _ = images[0].pixels.shape
            raise UniterError(
                f"There is not enough memory for a batch of {len(images)} at {width}x{height} "
                "pixels. Give a smaller --batch-size or --image-size."
            ) from error
        return _to_regions(found, images)


def check_image_size(size: int) -> None:
    if not MIN_SIDE <= size <= MAX_IMAGE_SIZE:
        raise UniterError(
            f"The image size {size} is too {'small' if size < MIN_SIDE else 'large'}. "
            f"Give a short side of {MIN_SIDE} to {MAX_IMAGE_SIZE} pixels."
        )


def _to_regions(found: Sequence[Detections], images: Sequence[Resized]) -> list[Regions]:
    """Bring a whole batch from the device in one transfer, since each one waits for it."""
    flat = [array.flatten() for detections in found for array in detections]
    pieces = iter(torch.cat(flat).cpu().split(list(map(len, flat))))
    regions = []
    for detections, image in zip(found, images, strict=True):
        features, boxes, confidences, soft_labels = (
            next(pieces).view(array.shape).numpy() for array in detections
        )
        classes = soft_labels if soft_labels.size else None
        regions.append(Regions(features, boxes, confidences, classes, image.width, image.height))
    return regions


def with_confidences(found: list[Detections], confidences: Sequence[Tensor]) -> list[Detections]:
    return [image._replace(confidences=new) for image, new in zip(found, confidences, strict=True)]


def beside(tensor: Tensor, values: ArrayLike) -> Tensor:
    """Put `values` on the device of `tensor`, in float32. `new_tensor` would wait for a GPU."""
    return torch.tensor(values, dtype=torch.float32).to(tensor.device, non_blocking=True)


def extent(pixels: Tensor) -> Tensor:
    """Width, height, width, height of `pixels` [..., h, w]: the scale of a normalised box."""
    height, width = pixels.shape[-2:]
    return beside(pixels, [width, height, width, height])


def mean_pool(maps: Tensor, boxes: Sequence[Tensor]) -> Sequence[Tensor]:
    """For each image, the mean [n, channels] of `maps` within its normalised boxes [n, 4]."""
    scale = extent(maps)
    pooled = roi_align(maps.float(), [corners * scale for corners in boxes], 1, aligned=True)
    return pooled.flatten(1).split(list(map(len, boxes)))
