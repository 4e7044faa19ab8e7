"""The detectors whose trained weights are on the hub."""

import json

import numpy as np
import pytest
import torch
import transformers
from torchvision.ops import box_iou
from torchvision.transforms.functional import normalize, to_tensor

from uniter.data.store import FeatureStore
from uniter.extract import BoxRule, Runtime, SuppliedBoxes, build_detector, decode_image, extract

pytestmark = pytest.mark.hub
C4 = pytest.param("detectron2-imagenet", marks=pytest.mark.detectron2)


def model_input(image):
    return normalize(to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]


@pytest.fixture(scope="module")
def detr():
    return build_detector("detr", image_size=224)


@pytest.mark.parametrize("name", ["grid", C4])
@torch.no_grad()
def test_the_whole_image_is_described_as_transformers_resnet_does(name, picture, fp32):
    image = picture(0, (224, 224))
    resnet = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    features = resnet.resnet(model_input(image)).pooler_output
    detector = build_detector(name, image_size=224, runtime=fp32)

    (regions,) = detector([detector.resize(image)], [np.array([[0, 0, 1, 1]])])

    np.testing.assert_allclose(regions.features, features.flatten(1), atol=1e-4)
    probabilities = resnet.classifier(features).softmax(-1)
    np.testing.assert_allclose(regions.soft_labels[:, 1:], probabilities, atol=1e-4)
    assert regions.soft_labels[0, 0] == 0


@torch.no_grad()
def test_detr_regions_are_the_queries_of_transformers_detr(picture, fp32):
    image = picture(0, (160, 128))
    stock = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    outputs = stock(model_input(image))
    boxes = transformers.image_transforms.center_to_corners_format(outputs.pred_boxes[0])
    probabilities = outputs.logits[0].softmax(-1)
    detector = build_detector("detr", image_size=128, runtime=fp32)

    (regions,) = detector([detector.resize(image)], BoxRule(20, 20))

    assert regions.boxes[0].tolist() == [0, 0, 1, 1]
    whole = stock.model.backbone.model(model_input(image))[-1].mean((2, 3))[0]
    np.testing.assert_allclose(regions.features[0], whole, atol=1e-4)
    overlaps, queries = box_iou(torch.tensor(regions.boxes[1:]), boxes.clamp(0, 1)).max(1)
    assert overlaps.min() > 0.99
    np.testing.assert_allclose(regions.soft_labels[1:, 0], probabilities[queries, -1], atol=1e-3)
    np.testing.assert_allclose(regions.soft_labels[1:, 1:], probabilities[queries, :-1], atol=1e-3)


def test_regions_do_not_depend_on_batch_companions(detr, picture):
    images = [detr.resize(picture(seed)) for seed in range(3)]
    rule = BoxRule(1, 100, threshold=0.9)
    alone, together = detr(images[2:], rule)[0], detr(images, rule)[2]
    np.testing.assert_allclose(alone.boxes, together.boxes, atol=0.01)
    assert np.linalg.norm(alone.features - together.features) < 0.02 * np.linalg.norm(
        alone.features
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_features_are_close_to_fp32(device, picture, fp32):
    plain, fast = (
        torch.tensor(detector([detector.resize(picture(0))], BoxRule())[0].features)
        for runtime in (fp32, Runtime(device, "bf16"))
        for detector in [build_detector("grid", image_size=64, runtime=runtime)]
    )
    assert not torch.equal(plain, fast)
    assert torch.cosine_similarity(plain, fast).min() > 0.98


@pytest.mark.parametrize("name", ["detr", C4])
def test_large_coco_objects_are_found(name, real_data):
    coco = json.loads((real_data / "formats/coco/annotations/instances_val2017.json").read_text())
    detector = build_detector(name, image_size=224)
    overlaps = []
    for entry in coco["images"][:6]:
        image = decode_image(real_data / "formats/coco/val2017" / entry["file_name"])
        (regions,) = detector([detector.resize(image)], BoxRule())
        assert 10 <= len(regions.boxes) <= 100
        assert (np.diff(regions.confidences) <= 0).all()
        boxes = torch.tensor(regions.boxes) * torch.tensor(image.size * 2)
        for annotation in coco["annotations"]:
            x, y, width, height = annotation["bbox"]
            if annotation["image_id"] == entry["id"] and min(width, height) > 64:
                overlaps.append(box_iou(torch.tensor([[x, y, x + width, y + height]]), boxes).max())
    assert np.mean(np.array(overlaps) > 0.5) > 0.7


def test_detr_labels_supplied_coco_boxes_with_their_class(detr, real_data, tmp_path):
    path = real_data / "formats/coco/annotations/instances_val2017.json"
    coco = json.loads(path.read_text())
    names = {image["file_name"]: image["id"] for image in coco["images"][:12]}
    images = [real_data / "formats/coco/val2017" / name for name in names]
    extract(images, tmp_path, detr, SuppliedBoxes(path))
    store, right = FeatureStore(tmp_path), []
    for row, key in enumerate(store.keys.to_pylist()):
        boxes = [box for box in coco["annotations"] if box["image_id"] == names[key]]
        for box, label in zip(boxes, store[row].soft_labels[:, 1:].argmax(1), strict=True):
            if box["area"] > 64 * 64:
                right.append(label == box["category_id"])
    assert np.mean(right) > 0.6
