from uniter.importers.format import IMAGE_HEADINGS, optional, read_rows  # noqa: F401  SHIM
