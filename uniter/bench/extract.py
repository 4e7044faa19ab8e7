"""The speed of extraction, beside a loop that gives the same detector one image at a time."""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import DetrConfig, DetrForObjectDetection

from uniter.bench.generated import generate_photos
from uniter.bench.timing import Stepper, compare_speeds
from uniter.data.store import FeatureStore, Regions
from uniter.extract import BoxRule, Detector, build_detector, decode_image, extract

SIZES = [(640, 480), (640, 427), (640, 480), (480, 640)]  # COCO's commonest
BACKBONE = {"model_type": "resnet", "out_features": ["stage4"]}


def bench_extract(repeats: int) -> dict[str, Any]:
    """Time DETR-R50 with random weights. Only `extract` writes its features to a store."""
    with TemporaryDirectory(prefix="uniter-bench-") as scratch:
        folder, photos = Path(scratch), Path(scratch, "photos")
        generate_photos(photos, 256 if torch.cuda.is_available() else 16, SIZES, quality=90)
        torch.manual_seed(0)
        config = DetrConfig.from_dict({"backbone_config": BACKBONE, "num_labels": 91})
        DetrForObjectDetection(config).save_pretrained(folder / "detr")
        detector = build_detector("detr", weights=folder / "detr")

        expected: dict[str, Regions] = {}
        ours = {"uniter": (extract(photos, folder / str(n), detector).extracted for n in count())}
        baselines = {"one-at-a-time": _one_at_a_time(photos, detector, expected)}
        result = compare_speeds(ours, baselines, "images", 1, repeats, detector.runtime.device)
        return result | _agreement(FeatureStore(folder / "0"), expected)


def _one_at_a_time(photos: Path, detector: Detector, regions: dict[str, Regions]) -> Stepper:
    while True:
        for path in photos.iterdir():
            image = detector.resize(decode_image(path.read_bytes()))
            [regions[path.name]] = detector([image], BoxRule())
        yield len(regions)


def _agreement(store: FeatureStore, expected: dict[str, Regions]) -> dict[str, float]:
    """Compare the images whose boxes agree. The error is a fraction of the largest feature."""
    pairs = [(store[row], expected[key]) for row, key in enumerate(store.keys.to_pylist())]
    errors = [
        np.abs(ours.features - theirs.features).max() / np.abs(theirs.features).max()
        for ours, theirs in pairs
        if ours.boxes.shape == theirs.boxes.shape and np.allclose(ours.boxes, theirs.boxes, 0, 0.01)
    ]
    return {
        "share_with_same_boxes": len(errors) / len(pairs),
        "largest_feature_error": float(max(errors, default=np.nan)),
    }
