"""The detectors, by name."""

import inspect
import pkgutil
from typing import Any

from uniter.errors import UniterError
from uniter.extract.detectors.base import Detector

# Imported on demand, because transformers is slow to import.
DETECTORS = {
    "detr": "detr:Detr",
    "grid": "grid:Grid",
    "dino": "dino:Dino",
    "detectron2": "faster_rcnn:FasterRcnn",
    "detectron2-imagenet": "detectron2_imagenet:Detectron2ImageNet",
    "visual-genome": "visual_genome:VisualGenome",
}


def build_detector(name: str, **options: Any) -> Detector:
    """`build_detector(**manifest.detector)` rebuilds the detector of a feature store."""
    if name not in DETECTORS:
        raise UniterError(f"There is no detector {name!r}. Choose from {', '.join(DETECTORS)}.")
    kind = pkgutil.resolve_name(f"{__name__}.{DETECTORS[name]}")
    try:
        inspect.signature(kind).bind(**options)
    except TypeError as error:
        raise UniterError(f"Wrong options for the detector {name}: {error}.") from error
    return kind(**options)
