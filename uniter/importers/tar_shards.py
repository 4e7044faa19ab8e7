from uniter.data.archives import by_key, damaged_archive, is_hidden, tar_members  # noqa: F401  SHIM
