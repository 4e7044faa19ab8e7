"""Ways to fuse modalities, each an `nn.Module` that works alone or inside a task's head."""

from uniter.fusion.base import FeatureFusion, Fusion
from uniter.fusion.decision import DecisionFusion
from uniter.fusion.inputs import Input, Padded
from uniter.fusion.registry import FUSIONS, build_fusion

__all__ = [
    "FUSIONS",
    "DecisionFusion",
    "FeatureFusion",
    "Fusion",
    "Input",
    "Padded",
    "build_fusion",
]
