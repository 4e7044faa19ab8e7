from uniter.ops.devices import DTYPES, Precision, native_precision  # noqa: F401  SHIM
