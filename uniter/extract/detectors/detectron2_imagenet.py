"""An ImageNet ResNet-50 inside a detectron2 C4 model, over DETR's boxes or supplied ones."""

import re
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor
from torchvision.models import ResNet

from uniter.extract.box_rule import BoxRule
from uniter.extract.detectors.base import Detections, with_confidences
from uniter.extract.detectors.detr import Detr
from uniter.extract.detectors.imagenet import PIXEL_MEAN, PIXEL_STD, ImageNetDetector
from uniter.extract.detectors.rcnn import Rcnn

# detectron2's defaults are a ResNet-50 C4.
CONFIG = {
    "INPUT.FORMAT": "RGB",
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "MODEL.PIXEL_MEAN": PIXEL_MEAN,
    "MODEL.PIXEL_STD": PIXEL_STD,
}
# From torchvision's tensor names to detectron2's, in this order.
RENAMES = {
    r"bn(\d)": r"conv\1.norm",
    r"downsample\.0": "shortcut",
    r"downsample\.1": "shortcut.norm",
    r"^conv1": "backbone.stem.conv1",
    r"^layer1": "backbone.res2",
    r"^layer2": "backbone.res3",
    r"^layer3": "backbone.res4",
    r"^layer4": "roi_heads.res5",
}


class Detectron2ImageNet(ImageNetDetector):
    name = "detectron2-imagenet"
    default_image_size = 480
    num_proposals = 101  # DETR's queries and the whole image.

    def build(self, resnet: ResNet) -> None:
        weights = {_renamed(name): values for name, values in resnet.state_dict().items()}
        self.rcnn = Rcnn(CONFIG)
        self.rcnn.load("features-only", self.runtime, weights, "ResNet-50", unused=("fc.",))

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        found = self.detr.detect(pixels, rule)
        described = self.describe(pixels, [image.boxes for image in found])
        return with_confidences(described, [image.confidences for image in found])

    @cached_property
    def detr(self) -> Detr:
        """Loaded on first use, since supplied boxes do without it."""
        return Detr(runtime=self.runtime)

    def pool(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Tensor]:
        return [image.features for image in self.rcnn(pixels, boxes)]


def _renamed(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
