"""detectron2's own forward pass is the oracle. Weights are random."""

import json

import numpy as np
import pytest
import torch

from uniter.errors import UniterError
from uniter.extract import BoxRule, Runtime, build_detector

pytestmark = pytest.mark.detectron2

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
    from detectron2.modeling import build_model

    torch.manual_seed(0)
    model = build_model(cfg).eval()
    for name, values in model.state_dict().items():
        if ".norm." in name:
            values.add_(0.2 * torch.rand_like(values))
        if name.endswith("conv3.weight"):
            values.mul_(0.1)
    return model


@pytest.fixture(params=["C4", "FPN"])
def small(request, tmp_path):
    from detectron2 import model_zoo
    from detectron2.config import get_cfg

    base = model_zoo.get_config_file(f"COCO-Detection/faster_rcnn_R_50_{request.param}_1x.yaml")
    (tmp_path / "small.yaml").write_text(SMALL.format(base=base))
    cfg = get_cfg()
    cfg.merge_from_file(str(tmp_path / "small.yaml"))
    cfg.MODEL.DEVICE = "cpu"
    model = random_model(cfg)
    torch.save({"model": model.state_dict()}, tmp_path / "small.pth")
    return model, {"config": tmp_path / "small.yaml", "weights": tmp_path / "small.pth"}


@torch.no_grad()
def test_regions_are_what_detectron2_gives_its_classifier(small, picture, fp32):
    model, files = small
    image, seen = picture(0, (140, 96)), {}
    model.proposal_generator.register_forward_hook(
        lambda _, __, out: seen.update(boxes=out[0][0].proposal_boxes.tensor)
    )
    model.roi_heads.box_predictor.register_forward_hook(
        lambda _, given, out: seen.update(features=given[0], probabilities=out[0].softmax(-1))
    )
    model([{"image": torch.tensor(np.array(image)[..., ::-1].copy()).permute(2, 0, 1)}])
    detector = build_detector("detectron2", **files, runtime=fp32)

    _, regions = detector(
        [detector.resize(picture(1, (140, 96))), detector.resize(image)], BoxRule()
    )

    pixels = torch.tensor(regions.boxes) * torch.tensor([140, 96, 140, 96])
    distances, rows = (pixels[:, None] - seen["boxes"]).abs().amax(-1).min(1)
    assert len(rows) == 10
    assert distances.max() < 0.01
    np.testing.assert_allclose(regions.features, seen["features"][rows], atol=1e-3)
    background_first = seen["probabilities"][rows][:, [5, 0, 1, 2, 3, 4]]
    np.testing.assert_allclose(regions.soft_labels, background_first, atol=1e-4)
    assert regions.confidences[0] == pytest.approx(
        seen["probabilities"][:, :5].max().item(), abs=1e-4
    )

    fast = build_detector("detectron2", **files, runtime=Runtime("cpu", "bf16"))
    (again,) = fast([fast.resize(image)], [regions.boxes])
    assert np.array_equal(again.boxes, regions.boxes)
    assert np.linalg.norm(again.features - regions.features) < 0.05 * np.linalg.norm(again.features)


def test_the_identity_rebuilds_the_detector_without_its_config_file(small, picture, tmp_path):
    _, files = small
    first = build_detector("detectron2", **files)
    stored = json.dumps(first.identity)
    assert str(tmp_path) not in stored
    second = build_detector(**json.loads(stored) | {"weights": files["weights"]})
    assert second.identity == json.loads(stored) == first.identity
    a, b = (each([each.resize(picture(0))], BoxRule())[0] for each in (first, second))
    assert np.array_equal(a.features, b.features)


def test_missing_norm_statistics_are_not_invented(small):
    model, files = small
    weights = {name: values for name, values in model.state_dict().items() if "_var" not in name}
    torch.save(weights, files["weights"])
    with pytest.raises(UniterError, match=r"missing, such as .*running_var"):
        build_detector("detectron2", **files)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("SEED: !!python/object/apply:eval ['1 + 1']", "plain YAML"),
        ("MODEL: {CAFFE_MAXPOOL: true}", "MODEL.CAFFE_MAXPOOL"),
        ("MODEL: {ROI_HEADS: {NAME: CascadeROIHeads}}", "Use Res5ROIHeads or"),
    ],
)
def test_unusable_configs_are_refused(tmp_path, content, problem):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(UniterError, match=problem):
        build_detector("detectron2", config=tmp_path / "a.yaml", weights="unread.pth")


def test_configs_are_found_in_the_model_zoo():
    from uniter.extract.detectors.rcnn_config import read_config

    assert read_config("COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml").MODEL.RESNETS.DEPTH == 101


def test_visual_genome_takes_the_bottom_up_layout(tmp_path, picture, fp32):
    from uniter.extract.detectors.rcnn_config import read_config
    from uniter.extract.detectors.visual_genome import CONFIG

    weights = random_model(read_config(CONFIG)).state_dict()
    assert weights["proposal_generator.rpn_head.anchor_deltas.weight"].shape == (48, 512, 1, 1)
    weights["backbone.stem.conv1.weight"] /= 57
    weights["proposal_generator.rpn_head.anchor_deltas.weight"].zero_()
    anchors = torch.tensor([[-2.0, -2, 18, 18]] * 12)
    weights["proposal_generator.anchor_generator.cell_anchors.0"] = anchors
    weights["roi_heads.box_predictor.fc_attr.weight"] = torch.zeros(512, 2304)
    torch.save(weights, tmp_path / "vg.pth")
    detector = build_detector(
        "visual-genome", weights=tmp_path / "vg.pth", image_size=66, runtime=fp32
    )
    model, sides = detector.rcnn.model, []
    for layer in (model.backbone.stem, model.roi_heads.res5):
        layer.register_forward_hook(lambda _, __, out: sides.append(out.shape[-1]))

    (regions,) = detector([detector.resize(picture(0))], BoxRule(3, 3))

    assert sides == [16, 14]  # A stock model gives 17 and 7.
    assert (regions.features.shape, regions.soft_labels.shape) == ((3, 2048), (3, 1601))
    assert ((regions.boxes[:, 2:] - regions.boxes[:, :2]) * 66).max() < 20.01
