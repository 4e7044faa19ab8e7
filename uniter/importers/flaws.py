from uniter.data.annotations import Flaws  # noqa: F401  SHIM
