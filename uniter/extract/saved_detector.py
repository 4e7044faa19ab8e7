from uniter.extract.detectors import rebuild_detector  # noqa: F401  SHIM
