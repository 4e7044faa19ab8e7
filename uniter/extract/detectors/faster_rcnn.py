"""Any detectron2 Faster R-CNN, with a C4 or an FPN backbone."""

from collections.abc import Sequence
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from uniter.extract.box_rule import BoxRule, nms_confidences
from uniter.extract.detectors.base import Detections, Detector, check_image_size, with_confidences
from uniter.extract.detectors.rcnn import Config, Pooled, Rcnn, Variant
from uniter.extract.runtime import Runtime
from uniter.extract.weights import identify, read_weights

CLASSIFIER = "roi_heads.box_predictor.cls_score"


class FasterRcnn(Detector):
    """As in UNITER, regions are the RPN's proposals: box regression is ignored."""

    variant: Variant = "stock"
    unused_weights: tuple[str, ...] = ()

    def __init__(
        self,
        config: Config,
        weights: Path | str,
        image_size: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        if image_size is not None:
            check_image_size(image_size)  # before the child takes its seconds to start
        self.rcnn = Rcnn(config)
        super().__init__(self.rcnn.short_side if image_size is None else image_size, runtime)
        self.identity = {
            "name": "detectron2",
            "weights": identify(weights),
            "image_size": self.image_size,
            "config": self.rcnn.changes,
        }
        tensors = read_weights(weights)
        self.rcnn.load(self.variant, self.runtime, tensors, weights, self.unused_weights)
        self._classifier = [
            tensors[f"{CLASSIFIER}.{name}"].float().to(self.runtime.device)
            for name in ("weight", "bias")
        ]
        self.num_classes, self.feature_size = self._classifier[0].shape
        self.num_proposals = self.rcnn.num_proposals
        self.long_side_ratio = self.rcnn.long_side / self.rcnn.short_side

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        proposals = list(map(self._classify, self.rcnn(pixels)))
        confidences = nms_confidences(
            [image.boxes for image in proposals], [image.soft_labels[:, 1:] for image in proposals]
        )
        scored = with_confidences(proposals, confidences)
        return [
            Detections(*(array[rows] for array in image))
            for image, rows in zip(scored, rule.keep(confidences), strict=True)
        ]

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        return list(map(self._classify, self.rcnn(pixels, boxes)))

    def _classify(self, image: Pooled) -> Detections:
        # detectron2 has the background last.
        soft_labels = F.linear(image.features, *self._classifier).softmax(-1).roll(1, -1)
        return Detections.at(image.boxes, image.features, soft_labels)
