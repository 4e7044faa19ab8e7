"""`Detector`, which turns resized images into regions, and the parts that all detectors share.

A detector has a proposer, which says where the regions are, and describes what each one holds.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self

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
from uniter.extract.detectors.weights import identify
from uniter.extract.detectron2_child.tuning import Tuner
from uniter.ops.devices import DTYPES, check_supported, native_precision

# One cell of a ResNet's last feature map.
MIN_SIDE = 32
# Five times what detectors are trained at. There, one image's activations take gigabytes.
MAX_IMAGE_SIZE = 4096
WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)
GRID_CELLS = [(x / 3, y / 3, (x + 1) / 3, (y + 1) / 3) for y in range(3) for x in range(3)]
# ImageNet's, for RGB from 0 to 255.
PIXEL_MEAN, PIXEL_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc")


class Runtime(Tuner):
    """The device on which a detector runs, and the precision of its convolutions.

    By default, that is this process's GPU if there is one, in the device's fastest precision.
    """

    def __init__(
        self, device: torch.device | str | None = None, precision: str | None = None
    ) -> None:
        if device is None:
            has_gpu = torch.cuda.is_available()
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu"
        try:
            self.device = torch.device(device)
            check_supported(self.device)
            torch.empty(1, device=self.device)
        except (RuntimeError, AssertionError) as error:
            raise UniterError(f"Cannot use the device {device} ({error}). Name another.") from error
        self.dtype = DTYPES[precision or native_precision(self.device)]


class Resized(NamedTuple):
    """An image scaled for a detector, with the width and height of the original photo."""

    pixels: Tensor  # [h, w, 3], RGB in uint8
    width: int
    height: int
    square: Tensor | None = None  # for a `Describer`, whose proposer may need `pixels`


class Detections(NamedTuple):
    """The arrays of one image's `Regions`, as tensors on the detector's device."""

    features: Tensor
    boxes: Tensor
    confidences: Tensor
    soft_labels: Tensor

    @classmethod
    def at(cls, boxes: Tensor, features: Tensor, soft_labels: Tensor) -> Self:
        """Return the detections at `boxes`, each with a confidence of 1."""
        return cls(features, boxes, boxes.new_ones(len(boxes)), soft_labels)


class Proposals(NamedTuple):
    """The normalised boxes [n, 4] and their confidences [n], for each image of a batch."""

    boxes: Sequence[Tensor]
    confidences: Sequence[Tensor]

    def score(self, described: Sequence[Detections]) -> list[Detections]:
        """Give these confidences to the descriptions of these boxes."""
        pairs = zip(described, self.confidences, strict=True)
        return [image._replace(confidences=confidences) for image, confidences in pairs]


class Proposer(Protocol):
    """The part of a detector that says where the regions are."""

    def propose(self, pixels: Tensor, rule: BoxRule) -> Proposals:
        """Return the boxes that `rule` keeps in `pixels` [batch, 3, h, w], RGB from 0 to 255."""


class GridProposer:
    """A proposer of the whole image and the cells of a 3x3 grid, whatever the image shows."""

    num_proposals = 1 + len(GRID_CELLS)

    def propose(self, pixels: Tensor, rule: BoxRule) -> Proposals:
        boxes = on_device_of(pixels, [WHOLE_IMAGE, *GRID_CELLS][: rule.max_boxes])
        return Proposals([boxes] * len(pixels), [boxes.new_ones(len(boxes))] * len(pixels))


class Detector(ABC):
    """A detector turns images into regions.

    A subclass sets the attributes and writes `describe`. It has a `proposer`, or else writes
    `detect`, as when one forward pass both proposes and describes.

    Attributes:
        identity: what decides the meaning of a feature, as arguments of `build_detector`.
        num_classes: soft-label columns, the background first.
        num_proposals: the most boxes that it can find in an image.
        long_side_ratio: an image's long side is at most `image_size` times this.
        side_multiple: sides are rounded to a multiple of this, so more images share a batch.
    """

    identity: dict[str, JsonValue]
    proposer: Proposer
    feature_size: int
    num_classes: int
    num_proposals: int
    long_side_ratio: float = 5 / 3
    side_multiple: int = 1

    def __init__(self, image_size: int, runtime: Runtime | None = None) -> None:
        check_image_size(image_size)
        self.image_size, self.runtime = image_size, runtime or Runtime()

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        """Find and describe the regions of `pixels` [batch, 3, h, w], RGB from 0 to 255."""
        proposals = self.proposer.propose(pixels, rule)
        return proposals.score(self.describe(pixels, proposals.boxes))

    @abstractmethod
    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        """Describe each image's normalised `boxes` [n, 4], in order and with confidence 1."""

    def without_soft_labels(self) -> Self:
        """Return a detector with the same features, which may leave out costly soft labels."""
        return self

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
        """Return the regions of images of one shape, kept by a rule or at their normalised boxes.

        Nothing is padded, as that would change the features near an image's border.
        """
        try:
            pixels = torch.stack([image.pixels for image in images]).to(self.runtime.device)
            pixels = pixels.permute(0, 3, 1, 2).float()
            if isinstance(boxes, BoxRule):
                detections = self.detect(pixels, boxes)
            else:
                detections = self.describe(pixels, [on_device_of(pixels, rows) for rows in boxes])
        except (RuntimeError, UniterError) as error:
            # On a CPU, and from detectron2's process, only the words tell.
            if not any(words in str(error) for words in OUT_OF_MEMORY):
                raise
            height, width, _ = images[0].pixels.shape
            raise UniterError(
                f"There is not enough memory for a batch of {len(images)} at {width}x{height} "
                "pixels. Give a smaller --batch-size or --image-size."
            ) from error
        return _to_regions(detections, images)


class PretrainedDetector(Detector):
    """A pretrained detector is known by its name, weights and image size, which rebuild it."""

    name: str
    default_weights: str
    default_image_size: int

    def __init__(
        self,
        weights: Path | str | None = None,
        image_size: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        weights = self.default_weights if weights is None else weights
        image_size = self.default_image_size if image_size is None else image_size
        super().__init__(image_size, runtime)
        self.identity = {"name": self.name, "weights": identify(weights), "image_size": image_size}
        self.load(weights)

    @abstractmethod
    def load(self, weights: Path | str) -> None:
        """Build the network from `weights`, and set the attributes that depend on it."""


def check_image_size(size: int) -> None:
    if not MIN_SIDE <= size <= MAX_IMAGE_SIZE:
        raise UniterError(
            f"The image size {size} is too {'small' if size < MIN_SIDE else 'large'}. "
            f"Give a short side of {MIN_SIDE} to {MAX_IMAGE_SIZE} pixels."
        )


def _to_regions(batch: Sequence[Detections], images: Sequence[Resized]) -> list[Regions]:
    """Bring a whole batch from the device in one transfer, since each one waits for it."""
    flat = [array.flatten() for detections in batch for array in detections]
    pieces = iter(torch.cat(flat).cpu().split(list(map(len, flat))))
    regions = []
    for detections, image in zip(batch, images, strict=True):
        features, boxes, confidences, soft_labels = (
            next(pieces).view(array.shape).numpy() for array in detections
        )
        classes = soft_labels if soft_labels.size else None
        regions.append(Regions(features, boxes, confidences, classes, image.width, image.height))
    return regions


def on_device_of(tensor: Tensor, values: ArrayLike) -> Tensor:
    """Put `values` on the device of `tensor`, in float32. `new_tensor` would wait for a GPU."""
    return torch.tensor(values, dtype=torch.float32).to(tensor.device, non_blocking=True)


def box_scale(pixels: Tensor) -> Tensor:
    """Return [w, h, w, h] of `pixels` [..., h, w], which scales a normalised box to them."""
    height, width = pixels.shape[-2:]
    return on_device_of(pixels, [width, height, width, height])


def standardize(pixels: Tensor) -> Tensor:
    """Scale `pixels` [batch, 3, h, w] as torchvision does, whose `normalize` waits for a GPU."""
    mean, std = on_device_of(pixels, [PIXEL_MEAN, PIXEL_STD])[..., None, None]
    return (pixels - mean) / std


def mean_pool(maps: Tensor, boxes: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each image's means [n, channels] of `maps` within its normalised boxes [n, 4]."""
    scale = box_scale(maps)
    pooled = roi_align(maps.float(), [corners * scale for corners in boxes], 1, aligned=True)
    return pooled.flatten(1).split(list(map(len, boxes)))
