from uniter.importers.entailment import NLVR2_COLUMNS as COLUMNS  # noqa: F401  SHIM
