from uniter.metrics.scores import iou  # noqa: F401  SHIM
