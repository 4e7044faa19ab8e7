from uniter.data.tables.table import ColumnFinder  # noqa: F401  SHIM
