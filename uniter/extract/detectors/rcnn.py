"""detectron2's Faster R-CNNs propose boxes with an RPN, and describe them with a box head."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter.extract.box_rule import BoxRule, nms_confidences
from uniter.extract.detectors.base import Detections, PretrainedDetector, Runtime
from uniter.extract.detectors.child_process import ChildProcess
from uniter.extract.detectors.weights import matching_weights, read_weights

Config = Path | str | Mapping[str, Any]
Variant = Literal["stock", "bottom-up", "features-only"]

VISUAL_GENOME_CONFIG = {
    "INPUT.MIN_SIZE_TEST": 600,
    "INPUT.MAX_SIZE_TEST": 1000,
    "MODEL.PIXEL_MEAN": [102.9801, 115.9465, 122.7717],
    "MODEL.RESNETS.DEPTH": 101,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[64, 128, 256, 512]],
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 16,
    "MODEL.RPN.CONV_DIMS": [512],
    "MODEL.RPN.POST_NMS_TOPK_TEST": 300,
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIPool",
    "MODEL.ROI_HEADS.NUM_CLASSES": 1600,
}
ATTRIBUTE_HEAD = ("cls_embedding", "fc_attr", "attr_score")


class Rcnn:
    """A handle on a detectron2 model that runs in a child process.

    Its config is a YAML file, a name in the model zoo, or changes by dotted key.

    Attributes:
        changes: how the config differs from detectron2's defaults.
    """

    def __init__(self, config: Config) -> None:
        self._child = ChildProcess()
        source = dict(config) if isinstance(config, Mapping) else str(config)
        fields = self._child.call("configure", source=source).fields
        self.changes, self.num_proposals = fields["changes"], fields["num_proposals"]
        self.short_side, self.long_side = fields["short_side"], fields["long_side"]

    def load(
        self,
        variant: Variant,
        runtime: Runtime,
        weights: Mapping[str, Tensor],
        source: object,
        unused: tuple[str, ...],
    ) -> None:
        """Build the network. The last three arguments are those of `matching_weights`."""
        device, dtype = str(runtime.device), str(runtime.dtype).removeprefix("torch.")
        model = self._child.set_up(
            "build", changes=self.changes, variant=variant, device=device, dtype=dtype
        ).fields
        matched = matching_weights(model["shapes"], model["required"], weights, source, unused)
        # safetensors refuses tensors that share memory.
        copies = {name: values.detach().clone() for name, values in matched.items()}
        self._child.set_up("load", copies)

    def __call__(
        self, pixels: Tensor, boxes: Sequence[Tensor] | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each image's normalised boxes [n, 4] and the box head's features [n, width].

        Without `boxes`, the RPN proposes them.
        """
        tensors = {"pixels": pixels.permute(0, 2, 3, 1).round().byte().cpu()}
        counts = None
        if boxes is not None:
            tensors["boxes"], counts = torch.cat(list(boxes)).cpu(), list(map(len, boxes))
        reply = self._child.call("regions", tensors, counts=counts)
        images = reply.tensors["regions"].to(pixels.device).split(reply.fields["counts"])
        return [(rows[:, :4], rows[:, 4:].contiguous()) for rows in images]


class FasterRcnn(PretrainedDetector):
    """Any Faster R-CNN of detectron2, with a C4 or an FPN backbone.

    As in UNITER, regions are the RPN's proposals: box regression is ignored.
    """

    name = "detectron2"
    variant: Variant = "stock"
    unused_weights: tuple[str, ...] = ()

    def __init__(
        self,
        config: Config,
        weights: Path | str,
        image_size: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        self.rcnn = Rcnn(config)
        self.default_image_size = self.rcnn.short_side
        self.num_proposals = self.rcnn.num_proposals
        self.long_side_ratio = self.rcnn.long_side / self.rcnn.short_side
        super().__init__(weights, image_size, runtime)
        self.identity["config"] = self.rcnn.changes

    def load(self, weights: Path | str) -> None:
        tensors = read_weights(weights)
        self.rcnn.load(self.variant, self.runtime, tensors, weights, self.unused_weights)
        self._classifier = [
            tensors[f"roi_heads.box_predictor.cls_score.{name}"].float().to(self.runtime.device)
            for name in ("weight", "bias")
        ]
        self.num_classes, self.feature_size = self._classifier[0].shape

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        # A box's confidence comes from its classes, so all are described before any is dropped.
        images = [self._classify(*image) for image in self.rcnn(pixels)]
        confidences = nms_confidences(
            [image.boxes for image in images], [image.soft_labels[:, 1:] for image in images]
        )
        return [
            Detections(
                image.features[rows], image.boxes[rows], scores[rows], image.soft_labels[rows]
            )
            for image, scores, rows in zip(images, confidences, rule.keep(confidences), strict=True)
        ]

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        return [self._classify(*image) for image in self.rcnn(pixels, boxes)]

    def _classify(self, boxes: Tensor, features: Tensor) -> Detections:
        # detectron2 has the background last.
        soft_labels = F.linear(features, *self._classifier).softmax(-1).roll(1, -1)
        return Detections.at(boxes, features, soft_labels)


class VisualGenome(FasterRcnn):
    """The bottom-up attention detector (Anderson et al. 2018) that UNITER was trained on.

    It is an R101-C4 for 1,600 classes, with weights in the layout of py-bottom-up-attention.
    """

    name, variant = "visual-genome", "bottom-up"
    unused_weights = tuple(f"roi_heads.box_predictor.{layer}." for layer in ATTRIBUTE_HEAD)

    def __init__(
        self, weights: Path | str, image_size: int | None = None, runtime: Runtime | None = None
    ) -> None:
        super().__init__(VISUAL_GENOME_CONFIG, weights, image_size, runtime)
        del self.identity["config"]
