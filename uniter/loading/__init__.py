"""The one way from a config or a saved folder to a model, its tokenizer and its task."""

from uniter.loading.parts import ModelParts, ModelSettings, check_detector, load

__all__ = ["ModelParts", "ModelSettings", "check_detector", "load"]
