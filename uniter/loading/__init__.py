"""Putting a model together: the one way from a config or a saved folder to its parts."""

from uniter.loading.parts import ModelParts, ModelSettings, check_detector, load

__all__ = ["ModelParts", "ModelSettings", "check_detector", "load"]
