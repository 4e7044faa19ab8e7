from uniter.metrics.scores import LabelCounts, regression_scores  # noqa: F401  SHIM
