"""The official scores of the downstream tasks."""

from uniter.metrics.vqa import vqa_accuracy

__all__ = ["vqa_accuracy"]
