"""The bottom-up attention detector (Anderson et al. 2018) that UNITER's released weights need."""

from pathlib import Path

from uniter.extract.detectors.faster_rcnn import FasterRcnn
from uniter.extract.runtime import Runtime

CONFIG = {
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


class VisualGenome(FasterRcnn):
    """An R101-C4 for 1,600 classes, with weights in the layout of py-bottom-up-attention."""

    variant = "bottom-up"
    unused_weights = tuple(f"roi_heads.box_predictor.{layer}." for layer in ATTRIBUTE_HEAD)

    def __init__(
        self, weights: Path | str, image_size: int | None = None, runtime: Runtime | None = None
    ) -> None:
        super().__init__(CONFIG, weights, image_size, runtime)
        del self.identity["config"]
        self.identity["name"] = "visual-genome"
