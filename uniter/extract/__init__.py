"""Extraction turns photos into regions: features, boxes, confidences and soft labels."""

from uniter.extract.box_rule import BoxRule
from uniter.extract.decode import decode_image
from uniter.extract.detectors import Detector, Runtime, build_detector
from uniter.extract.pipeline import Summary, extract
from uniter.extract.supplied_boxes import SuppliedBoxes

__all__ = [
    "BoxRule",
    "Detector",
    "Runtime",
    "Summary",
    "SuppliedBoxes",
    "build_detector",
    "decode_image",
    "extract",
]
