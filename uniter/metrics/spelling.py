from uniter.metrics.answers import answer_key, label_key  # noqa: F401  SHIM
