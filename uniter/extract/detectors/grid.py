"""No detection: ImageNet ResNet-50 features of the whole image and of a 3x3 grid."""

from collections.abc import Sequence

from torch import Tensor, nn
from torchvision.models import ResNet

from uniter.extract.box_rule import BoxRule
from uniter.extract.detectors.base import WHOLE_IMAGE, Detections, beside, mean_pool
from uniter.extract.detectors.imagenet import ImageNetDetector, standardize

CELLS = [(x / 3, y / 3, (x + 1) / 3, (y + 1) / 3) for y in range(3) for x in range(3)]
BOXES = [WHOLE_IMAGE, *CELLS]


class Grid(ImageNetDetector):
    """The network runs once per image, and a region is the mean of its part of the last map."""

    name = "grid"
    default_image_size = 224
    num_proposals = len(BOXES)

    def build(self, resnet: ResNet) -> None:
        *convolutions, _pool, _classifier = resnet.children()
        self.backbone = self.runtime.tune(nn.Sequential(*convolutions))

    def detect(self, pixels: Tensor, rule: BoxRule) -> list[Detections]:
        return self.describe(pixels, [beside(pixels, BOXES[: rule.max_boxes])] * len(pixels))

    def pool(self, pixels: Tensor, boxes: Sequence[Tensor]) -> Sequence[Tensor]:
        with self.runtime.autocast():
            maps = self.backbone(standardize(pixels))
        return mean_pool(maps, boxes)
