from uniter.ops.kernels.ipot import cosines  # noqa: F401  SHIM
