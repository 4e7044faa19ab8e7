"""Run by detectron2's Python: writes random models to a folder, and what they make of `image.png`.

It uses stock detectron2 and nothing of uniter.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from PIL import Image
from torch import nn

SMALL = """
_BASE_: {base}
INPUT: {{MIN_SIZE_TEST: 96, MAX_SIZE_TEST: 160}}
MODEL:
  PIXEL_STD: [57.0, 57.0, 57.0]
  RESNETS: {{STEM_OUT_CHANNELS: 8, RES2_OUT_CHANNELS: 16, WIDTH_PER_GROUP: 4}}
  FPN: {{OUT_CHANNELS: 16}}
  RPN: {{POST_NMS_TOPK_TEST: 30}}
  ROI_HEADS: {{NUM_CLASSES: 5}}
  ROI_BOX_HEAD: {{FC_DIM: 24}}
"""


def random_model(cfg):
    cfg.MODEL.DEVICE = "cpu"
    torch.manual_seed(0)
    model = build_model(cfg).eval()
    for name, values in model.state_dict().items():
        if ".norm." in name:
            values.add_(0.2 * torch.rand_like(values))
        if name.endswith("conv3.weight"):
            values.mul_(0.1)
    return model


def small(folder, name):
    base = model_zoo.get_config_file(f"COCO-Detection/faster_rcnn_R_50_{name}_1x.yaml")
    (folder / f"{name}.yaml").write_text(SMALL.format(base=base))
    cfg = get_cfg()
    cfg.merge_from_file(str(folder / f"{name}.yaml"))
    model = random_model(cfg)
    torch.save({"model": model.state_dict()}, folder / f"{name}.pth")
    return model


def bottom_up(folder):
    """Its anchors are in its weights, and so large that few outlast NMS."""
    cfg = get_cfg()
    cfg.MODEL.PIXEL_MEAN = [102.9801, 115.9465, 122.7717]
    cfg.MODEL.RESNETS.DEPTH = 101
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[64, 128, 256, 512]]
    cfg.MODEL.PROPOSAL_GENERATOR.MIN_SIZE = 16
    cfg.MODEL.RPN.CONV_DIMS = [512]
    cfg.MODEL.ROI_BOX_HEAD.POOLER_TYPE = "ROIPool"
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 1600
    model = random_model(cfg)
    rpn, stem = model.proposal_generator, model.backbone.stem
    stem.conv1.weight /= 57
    rpn.rpn_head.anchor_deltas.weight.zero_()
    rpn.anchor_generator.cell_anchors._buffers["0"][:] = torch.tensor([-42.0, -42, 58, 58])
    weights = model.state_dict() | dict(model.named_buffers())
    del weights["pixel_mean"], weights["pixel_std"]
    weights["roi_heads.box_predictor.fc_attr.weight"] = torch.zeros(512, 2304)
    torch.save(weights, folder / "bottom-up.pth")

    stem.forward = nn.Sequential(stem.conv1, nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)).forward
    for name, layer in model.roi_heads.res5.named_modules():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)
        if name.endswith("conv2"):
            layer.dilation = layer.padding = (2, 2)
    return model


def observe(model, image):
    """Return the proposals, and the classifier's input and output for them."""
    seen = {}
    model.proposal_generator.register_forward_hook(
        lambda _, __, out: seen.update(boxes=out[0][0].proposal_boxes.tensor)
    )
    model.roi_heads.box_predictor.register_forward_hook(
        lambda _, inputs, out: seen.update(features=inputs[0], probabilities=out[0].softmax(-1))
    )
    model([{"image": torch.tensor(np.array(image)[..., ::-1].copy()).permute(2, 0, 1)}])
    return seen


@torch.no_grad()
def main(folder):
    models = {name: small(folder, name) for name in ("C4", "FPN")}
    for name, model in (models | {"bottom-up": bottom_up(folder)}).items():
        np.savez(folder / f"{name}.npz", **observe(model, Image.open(folder / "image.png")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
