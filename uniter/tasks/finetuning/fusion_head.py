# SHIM
from uniter.tasks.finetuning.model import FusionSettings  # noqa: F401
