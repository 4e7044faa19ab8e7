"""Any detectron2 Faster R-CNN, with a C4 or an FPN backbone."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, build_model
from torch import Tensor

from uniter.extract.box_rule import BoxRule, nms_confidences
from uniter.extract.detectors.base import Detections, Detector, extent, with_confidences
from uniter.extract.detectors.rcnn import Maps, Rcnn
from uniter.extract.detectors.rcnn_config import changes, read_config
from uniter.extract.runtime import Runtime
from uniter.extract.weights import identify, load_weights, read_weights


class FasterRcnn(Detector):
    """As in UNITER, regions are the RPN's proposals: box regression is ignored."""

    unused_weights: tuple[str, ...] = ()

    def __init__(
        self,
        config: Path | str | Mapping[str, Any],
        weights: Path | str,
        image_size: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        cfg = read_config(config)
        super().__init__(cfg.INPUT.MIN_SIZE_TEST if image_size is None else image_size, runtime)
        weights_name = identify(weights)
        model = self.build(cfg)
        load_weights(model, read_weights(weights), weights, self.unused_weights)
        self.rcnn = Rcnn(model, self.runtime)
        self.classifier = model.roi_heads.box_predictor.cls_score
        self.num_classes, self.feature_size = self.classifier.weight.shape
        self.num_proposals = cfg.MODEL.RPN.POST_NMS_TOPK_TEST
        self.long_side_ratio = cfg.INPUT.MAX_SIZE_TEST / cfg.INPUT.MIN_SIZE_TEST
        self._wants_bgr = cfg.INPUT.FORMAT == "BGR"
        self.identity = {
            "name": "detectron2",
            "weights": weights_name,
            "image_size": self.image_size,
            "config": changes(cfg),
        }

    def build(self, cfg: CfgNode) -> GeneralizedRCNN:
        return build_model(cfg)

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        scale = extent(pixels)
        proposals = [
            self._describe(maps, self.rcnn.propose(maps, *pixels.shape[-2:]) / scale, scale)
            for maps in self._feature_maps(pixels)
        ]
        confidences = nms_confidences(
            [own.boxes for own in proposals], [own.soft_labels[:, 1:] for own in proposals]
        )
        return [own.kept_by(rule) for own in with_confidences(proposals, confidences)]

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        scale = extent(pixels)
        return [
            self._describe(maps, own, scale)
            for maps, own in zip(self._feature_maps(pixels), boxes, strict=True)
        ]

    def _feature_maps(self, pixels: Tensor) -> Iterator[Maps]:
        return self.rcnn.feature_maps(pixels[:, [2, 1, 0]] if self._wants_bgr else pixels)

    def _describe(self, maps: Maps, boxes: Tensor, scale: Tensor) -> Detections:
        features = self.rcnn.pool(maps, boxes * scale)
        # detectron2 has the background last.
        soft_labels = self.classifier(features).softmax(-1).roll(1, -1)
        return Detections.at(boxes, features, soft_labels)
