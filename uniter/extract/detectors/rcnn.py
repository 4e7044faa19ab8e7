"""A detectron2 R-CNN, run in the steps that region features need."""

from collections.abc import Iterator

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Boxes, ImageList
from torch import Tensor

from uniter.extract.runtime import Runtime

Maps = dict[str, Tensor]


class Rcnn:
    """Only the backbone and the box head run in reduced precision; boxes stay in float32."""

    def __init__(self, model: GeneralizedRCNN, runtime: Runtime) -> None:
        self.model, self.runtime = model.eval().to(runtime.device), runtime
        heads = model.roi_heads
        self._c4 = isinstance(heads, Res5ROIHeads)
        self._levels, self._pooler, head = (
            (heads.in_features, heads.pooler, heads.res5)
            if self._c4
            else (heads.box_in_features, heads.box_pooler, heads.box_head)
        )
        self._backbone, self._head = runtime.tune(model.backbone), runtime.tune(head)

    def feature_maps(self, pixels: Tensor) -> Iterator[Maps]:
        """Each image's maps, from `pixels` [batch, 3, h, w] in the model's channel order."""
        images = self.model.preprocess_image([{"image": image} for image in pixels])
        with self.runtime.autocast():
            maps = self._backbone(images.tensor)
        for image in range(len(pixels)):
            yield {level: values[image, None].float() for level, values in maps.items()}

    def propose(self, maps: Maps, height: int, width: int) -> Tensor:
        """The RPN's boxes [n, 4] for one image, in pixels."""
        sizes_only = ImageList(torch.empty(0), [(height, width)])
        (proposals,), _ = self.model.proposal_generator(sizes_only, maps)
        return proposals.proposal_boxes.tensor

    def pool(self, maps: Maps, boxes: Tensor) -> Tensor:
        """What the classifier sees [n, feature_size] of one image's `boxes` [n, 4] in pixels."""
        crops = self._pooler([maps[level] for level in self._levels], [Boxes(boxes)])
        with self.runtime.autocast():
            features = self._head(crops)
        return (
            features.mean((2, 3), dtype=torch.float32) if self._c4 else features.float().flatten(1)
        )
