# SHIM
from uniter.tasks.finetuning.task import FinetuningPlan  # noqa: F401
