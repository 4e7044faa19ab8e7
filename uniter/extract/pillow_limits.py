from uniter.extract.decode import raised_limits  # noqa: F401  SHIM
