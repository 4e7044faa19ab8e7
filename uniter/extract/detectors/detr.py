"""DETR (Carion et al. 2020) proposes boxes, and describes them with its backbone's features."""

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
    PretrainedDetector,
    Proposals,
    box_scale,
    mean_pool,
    on_device_of,
    standardize,
)
from uniter.extract.detectors.weights import load_pretrained

# In pixels of the scaled image, as in the bottom-up attention detector.
MIN_BOX_SIDE = 16


class _Network(DetrForObjectDetection):
    # The published weights hold a few counters of batch norms that were later frozen.
    _keys_to_ignore_on_load_unexpected = ["num_batches_tracked"]


class _Outputs(NamedTuple):
    """One forward pass gives the last feature map, and a box and classes for each query."""

    maps: Tensor  # [batch, channels, h, w]
    boxes: Tensor  # [batch, queries, 4]
    probabilities: Tensor  # [batch, queries, classes], the background first


class Detr(PretrainedDetector):
    """DETR is both a proposer and a describer. Its weights are a hub id or a saved folder.

    The first region is the whole image: DETR knows no sky, grass or street to put a box on.
    """

    name, default_weights, default_image_size = "detr", "facebook/detr-resnet-50", 480
    side_multiple = 32

    def load(self, weights: Path | str) -> None:
        # On a CPU, eager attention is faster than SDPA for so few tokens.
        network = load_pretrained(
            _Network, weights, "a DETR object detector", attn_implementation={"": "eager"}
        )
        self.network = self.runtime.tune(network)
        for stack in (network.model.encoder, network.model.decoder):
            stack.register_forward_pre_hook(_without_masks, with_kwargs=True)
        self.feature_size = network.model.input_projection.in_channels
        self.num_classes = network.class_labels_classifier.out_features
        self.num_proposals = 1 + network.config.num_queries

    def propose(self, pixels: Tensor, rule: BoxRule) -> Proposals:
        return _propose(self._forward(pixels), pixels, rule)

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        return _describe(self._forward(pixels), boxes)

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        outputs = self._forward(pixels)
        proposals = _propose(outputs, pixels, rule)
        return proposals.score(_describe(outputs, proposals.boxes))

    def _forward(self, pixels: Tensor) -> _Outputs:
        maps: list[Tensor] = []  # The model does not return its feature map.
        model = self.network.model
        hook = model.input_projection.register_forward_pre_hook(lambda _, seen: maps.extend(seen))
        with hook, self.runtime.autocast():
            states = model(standardize(pixels)).last_hidden_state.float()
        # Image by image, or a box's last bit would vary with the batch size.
        centred = torch.stack([self.network.bbox_predictor(image).sigmoid() for image in states])
        probabilities = self.network.class_labels_classifier(states).softmax(-1).roll(1, -1)
        return _Outputs(maps[0], box_convert(centred, "cxcywh", "xyxy").clamp(0, 1), probabilities)


def _propose(outputs: _Outputs, pixels: Tensor, rule: BoxRule) -> Proposals:
    sides = box_convert(outputs.boxes * box_scale(pixels), "xyxy", "xywh")[..., 2:]
    scores = outputs.probabilities[..., 1:] * (sides.amin(-1, keepdim=True) >= MIN_BOX_SIDE)
    suppressed = nms_confidences(outputs.boxes.unbind(), scores.unbind())
    whole, certain = on_device_of(pixels, [WHOLE_IMAGE]), pixels.new_ones(1)
    confidences = [torch.cat([certain, image]) for image in suppressed]
    kept = list(enumerate(rule.keep(confidences)))
    return Proposals(
        [torch.cat([whole, outputs.boxes[image]])[rows] for image, rows in kept],
        [confidences[image][rows] for image, rows in kept],
    )


def _describe(outputs: _Outputs, boxes: Sequence[Tensor]) -> list[Detections]:
    # DETR classifies only its own boxes, so any other takes the label of the closest.
    features = mean_pool(outputs.maps, boxes)
    images = zip(boxes, features, outputs.boxes, outputs.probabilities, strict=True)
    return [
        Detections.at(corners, pooled, labels[generalized_box_iou(corners, queries).argmax(1)])
        for corners, pooled, queries, labels in images
    ]


def _without_masks(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Drop the masks. Nothing is padded, and transformers would wait for a GPU to find that out."""
    return args, kwargs | {name: None for name in kwargs if name.endswith("attention_mask")}
