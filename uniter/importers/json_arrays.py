from uniter.data.annotations import read_array  # noqa: F401  SHIM
