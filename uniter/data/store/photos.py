from uniter.data.store.format import UNKNOWN, file_stamp, write_photos  # noqa: F401  SHIM
