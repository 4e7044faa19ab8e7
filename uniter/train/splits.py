from uniter.train.evaluate import scoring_sharding  # noqa: F401  SHIM
