from uniter.metrics.scores import recalls  # noqa: F401  SHIM
