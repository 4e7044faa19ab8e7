from uniter.model.checkpoint import DETECTOR, convert  # noqa: F401  SHIM
