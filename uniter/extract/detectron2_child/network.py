"""A detectron2 R-CNN, run in the steps that region features need."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.backbone.resnet import BasicStem
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Boxes, ImageList
from torch import Tensor

from .tuning import autocast, tune

Maps = dict[str, Tensor]


class Network:
    """Only the backbone and the box head run in reduced precision; boxes stay in float32."""

    def __init__(self, model: GeneralizedRCNN, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device, self.dtype = model.eval().to(device), device, dtype
        heads = model.roi_heads
        self._c4 = isinstance(heads, Res5ROIHeads)
        self._levels, self._pooler, head = (
            (heads.in_features, heads.pooler, heads.res5)
            if self._c4
            else (heads.box_in_features, heads.box_pooler, heads.box_head)
        )
        self._backbone, self._head = tune(model.backbone, device, dtype), tune(head, device, dtype)

    def feature_maps(self, pixels: Tensor) -> Iterator[Maps]:
        """Yield each image's maps, from `pixels` [batch, 3, h, w] in the model's channel order."""
        images = self.model.preprocess_image([{"image": image} for image in pixels])
        with autocast(self.device, self.dtype):
            maps = self._backbone(images.tensor)
        for image in range(len(pixels)):
            yield {level: values[image, None].float() for level, values in maps.items()}

    def propose(self, maps: Maps, height: int, width: int) -> Tensor:
        """Return the RPN's boxes [n, 4] for one image, in pixels."""
        sizes_only = ImageList(torch.empty(0), [(height, width)])
        (proposals,), _ = self.model.proposal_generator(sizes_only, maps)
        return proposals.proposal_boxes.tensor

    def pool(self, maps: Maps, boxes: Tensor) -> Tensor:
        """Return what the classifier sees [n, width] of one image's `boxes` [n, 4] in pixels."""
        crops = self._pooler([maps[level] for level in self._levels], [Boxes(boxes)])
        with autocast(self.device, self.dtype):
            features = self._head(crops)
        return (
            features.mean((2, 3), dtype=torch.float32) if self._c4 else features.float().flatten(1)
        )


class CaffeStem(BasicStem):
    def forward(self, pixels: Tensor) -> Tensor:
        return F.max_pool2d(self.conv1(pixels).relu_(), 3, stride=2, ceil_mode=True)


def make_bottom_up(model: GeneralizedRCNN, norm: str) -> None:
    """Turn a stock C4 model into that of bottom-up attention, in place.

    No weight changes shape, so a stock model would load that one's and be silently wrong.
    """
    model.backbone.stem = CaffeStem(norm=norm)
    res5 = model.roi_heads.res5
    res5[0].conv1.stride = res5[0].shortcut.stride = (1, 1)
    for block in res5:
        block.conv2.dilation = block.conv2.padding = (2, 2)
