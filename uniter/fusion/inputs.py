from uniter.fusion.base import as_vector, take_rows  # noqa: F401  SHIM
