"""DETR (Carion et al. 2020): its boxes and classes, with features pooled from its backbone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou
from transformers import DetrForObjectDetection

from uniter.extract.box_rule import BoxRule, nms_confidences
from uniter.extract.detectors.base import (
    WHOLE_IMAGE,
    Detections,
    Detector,
    beside,
    extent,
    mean_pool,
    with_confidences,
)
from uniter.extract.detectors.imagenet import standardize
from uniter.extract.pretrained import load_pretrained
from uniter.extract.runtime import Runtime
from uniter.extract.weights import identify

# In pixels of the scaled image, as in the bottom-up attention detector.
MIN_BOX_SIDE = 16


class _Network(DetrForObjectDetection):
    # The published weights hold a few counters of batch norms that were later frozen.
    _keys_to_ignore_on_load_unexpected = ["num_batches_tracked"]


class _Outputs(NamedTuple):
    """The last feature map, and each query's box [batch, n, 4] and classes, background first."""

    maps: Tensor
    boxes: Tensor
    probabilities: Tensor


def _without_masks(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Drop the masks. Nothing is padded, and transformers would wait for a GPU to find that out."""
    return args, kwargs | {name: None for name in kwargs if name.endswith("attention_mask")}


class Detr(Detector):
    """The first region is the whole image: DETR knows no sky, grass or street to put a box on.

    Args:
        weights: a hub id, or a folder written by `save_pretrained`.
    """

    side_multiple = 32

    def __init__(
        self,
        weights: Path | str = "facebook/detr-resnet-50",
        image_size: int = 480,
        runtime: Runtime | None = None,
    ) -> None:
        super().__init__(image_size, runtime)
        self.identity = {"name": "detr", "weights": identify(weights), "image_size": image_size}
        # On a CPU, eager attention is faster than SDPA for so few tokens.
        network = load_pretrained(
            _Network, weights, "a DETR object detector", attn_implementation={"": "eager"}
        )
        self.network = self.runtime.tune(network)
        for stack in (network.model.encoder, network.model.decoder):
            stack.register_forward_pre_hook(_without_masks, with_kwargs=True)
        self.feature_size = self.network.model.input_projection.in_channels
        self.num_classes = self.network.class_labels_classifier.out_features
        self.num_proposals = 1 + self.network.config.num_queries

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        outputs = self._run(pixels)
        sides = box_convert(outputs.boxes * extent(pixels), "xyxy", "xywh")[..., 2:]
        scores = outputs.probabilities[..., 1:] * (sides.amin(-1, keepdim=True) >= MIN_BOX_SIDE)
        suppressed = nms_confidences(outputs.boxes.unbind(), scores.unbind())
        whole, certain = beside(pixels, [WHOLE_IMAGE]), pixels.new_ones(1)
        candidates = [torch.cat([certain, image]) for image in suppressed]
        boxes, confidences = [], []
        for image, rows in enumerate(rule.keep(candidates)):
            boxes.append(torch.cat([whole, outputs.boxes[image]])[rows])
            confidences.append(candidates[image][rows])
        return with_confidences(self._describe(outputs, boxes), confidences)

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        return self._describe(self._run(pixels), boxes)

    def _run(self, pixels: Tensor) -> _Outputs:
        maps: list[Tensor] = []  # The model does not return its feature map.
        model = self.network.model
        hook = model.input_projection.register_forward_pre_hook(lambda _, seen: maps.extend(seen))
        with hook, self.runtime.autocast():
            states = model(standardize(pixels)).last_hidden_state.float()
        # Image by image, or a box's last bit would vary with the batch size.
        centred = torch.stack([self.network.bbox_predictor(image).sigmoid() for image in states])
        probabilities = self.network.class_labels_classifier(states).softmax(-1).roll(1, -1)
        return _Outputs(maps[0], box_convert(centred, "cxcywh", "xyxy").clamp(0, 1), probabilities)

    def _describe(self, outputs: _Outputs, boxes: Sequence[Tensor]) -> list[Detections]:
        """DETR classifies only its own boxes, so any other takes the label of the closest."""
        return [
            Detections.at(
                corners, features, labels[generalized_box_iou(corners, queries).argmax(1)]
            )
            for corners, features, queries, labels in zip(
                boxes,
                mean_pool(outputs.maps, boxes),
                outputs.boxes,
                outputs.probabilities,
                strict=True,
            )
        ]
