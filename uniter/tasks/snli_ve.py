# SHIM
from uniter.tasks.entailment import UniterForVisualEntailment  # noqa: F401
