"""UNITER's rule decides which of a detector's boxes become regions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_iou

from uniter.data.store.format import MAX_REGIONS
from uniter.errors import UniterError

NMS_IOU = 0.3


@dataclass(frozen=True)
class BoxRule:
    """Keep the boxes whose confidence reaches `threshold`, but `min_boxes` to `max_boxes` of them.

    Equal bounds give a fixed count.
    """

    min_boxes: int = 10
    max_boxes: int = 100
    threshold: float = 0.2

    def __post_init__(self) -> None:
        if not 1 <= self.min_boxes <= self.max_boxes <= MAX_REGIONS:
            raise UniterError(
                f"Cannot keep {self.min_boxes} to {self.max_boxes} boxes. "
                f"Give a range within 1 to {MAX_REGIONS}."
            )
        if not 0 <= self.threshold <= 1:
            raise UniterError(f"The threshold {self.threshold} is no probability. Give 0 to 1.")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self | None:
        """Return the rule in a manifest's settings, or None if no rule chose the boxes."""
        values = [settings.get(field.name) for field in fields(cls)]
        kinds = (int, int, int | float)
        return cls(*values) if all(map(isinstance, values, kinds)) else None  # type: ignore[arg-type]

    def keep(self, confidences: Sequence[Tensor]) -> list[Tensor]:
        """Return the rows to keep of each image's `confidences` [n], the most confident first."""
        # One wait for the device serves the whole batch.
        counts = torch.stack([(image >= self.threshold).sum() for image in confidences])
        kept = counts.clamp(self.min_boxes, self.max_boxes).tolist()
        return [
            image.argsort(descending=True, stable=True)[:count]
            for image, count in zip(confidences, kept, strict=True)
        ]


def nms_confidences(boxes: Sequence[Tensor], probabilities: Sequence[Tensor]) -> list[Tensor]:
    """Return each box's best probability among the classes in which it survives NMS, or else 0.

    All images and classes are suppressed side by side: Visual Genome has 1,600 classes, and
    a call of `nms` for each would wait on the GPU as often.

    Args:
        boxes: for each image, [n, 4].
        probabilities: for each image, [n, classes], without the background.
    """
    corners = pad_sequence(list(boxes), batch_first=True)
    scores = pad_sequence(list(probabilities), batch_first=True).mT  # [images, classes, n]
    overlaps = box_iou(corners, corners) > NMS_IOU
    overlaps.diagonal(dim1=1, dim2=2).fill_(False)
    images = torch.arange(len(boxes), device=corners.device)[:, None]
    alive = torch.ones(scores.shape, dtype=torch.bool, device=corners.device)
    for next_best in scores.argsort(dim=2, descending=True, stable=True).unbind(2):
        alive &= ~(overlaps[images, next_best] & alive.gather(2, next_best[..., None]))
    confidences = (scores * alive).amax(1)
    return [padded[: len(image)] for padded, image in zip(confidences, boxes, strict=True)]
