"""The official scores of the downstream tasks."""

from uniter.metrics.answers import vqa_accuracy

__all__ = ["vqa_accuracy"]
