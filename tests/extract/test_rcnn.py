"""detectron2's own forward pass is the oracle. Weights are random."""

import json

import numpy as np
import pytest
import torch

from uniter.errors import UniterError
from uniter.extract import BoxRule, Runtime, build_detector, decode_image
from uniter.extract.detectors.rcnn import Rcnn

pytestmark = pytest.mark.detectron2


@pytest.mark.parametrize("name", ["C4", "FPN", "bottom-up"])
def test_regions_are_what_detectron2_gives_its_classifier(name, oracle, picture, fp32):
    options = {"weights": oracle / f"{name}.pth", "runtime": fp32}
    if name == "bottom-up":
        detector = build_detector("visual-genome", image_size=96, **options)
    else:
        detector = build_detector("detectron2", config=oracle / f"{name}.yaml", **options)
    images = [picture(1, (140, 96)), decode_image(oracle / "image.png")]

    _, regions = detector(list(map(detector.resize, images)), BoxRule(3, 3))

    expected = np.load(oracle / f"{name}.npz")
    distances = np.abs(regions.boxes[:, None] * [140, 96, 140, 96] - expected["boxes"]).max(-1)
    rows, probabilities = distances.argmin(1), expected["probabilities"]
    assert len(rows) == 3
    assert distances.min(1).max() < 0.01
    np.testing.assert_allclose(regions.features, expected["features"][rows], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(regions.soft_labels, np.roll(probabilities[rows], 1, 1), atol=1e-4)
    assert regions.confidences[0] == pytest.approx(probabilities[:, :-1].max(), abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_identity_rebuilds_the_detector_in_bf16_without_its_config(device, c4, oracle, picture):
    stored = json.dumps(c4.identity)
    assert str(oracle) not in stored
    options = json.loads(stored) | {"weights": oracle / "C4.pth"}
    fast = build_detector(**options, runtime=Runtime(device, "bf16"))
    assert fast.identity == json.loads(stored) == c4.identity
    images = [c4.resize(picture(seed)) for seed in range(2)]
    detected = c4(images, BoxRule())

    described = fast(images, [detected[0].boxes, detected[1].boxes[:4]])

    for plain, again, count in zip(detected, described, (10, 4), strict=True):
        assert np.array_equal(again.boxes, plain.boxes[:count])
        error = np.linalg.norm(again.features - plain.features[:count])
        assert 0 < error < 0.05 * np.linalg.norm(again.features)


def test_missing_norm_statistics_are_not_invented(oracle, tmp_path):
    weights = torch.load(oracle / "C4.pth")["model"]
    torch.save({name: weights[name] for name in weights if "_var" not in name}, tmp_path / "a.pth")
    with pytest.raises(UniterError, match=r"missing, such as .*running_var"):
        build_detector("detectron2", config=oracle / "C4.yaml", weights=tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("SEED: !!python/object/apply:eval ['1 + 1']", "plain YAML"),
        ("MODEL: {CAFFE_MAXPOOL: true}", "MODEL.CAFFE_MAXPOOL"),
        ("MODEL: {ROI_HEADS: {NAME: CascadeROIHeads}}", "Use Res5ROIHeads or"),
        ("MODEL: {RESNETS: {DEPTH: 7}}", "failed with KeyError: 7. Check its config"),
        ("INPUT: {MIN_SIZE_TEST: 20000}", "size 20000 is too large"),
    ],
)
def test_unusable_configs_are_refused(tmp_path, oracle, content, problem):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(UniterError, match=problem):
        build_detector("detectron2", config=tmp_path / "a.yaml", weights=oracle / "C4.pth")


def test_configs_are_found_in_the_model_zoo():
    rcnn = Rcnn("COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml")
    assert rcnn.changes["MODEL.RESNETS.DEPTH"] == 101
