# SHIM
from uniter.tasks.pretraining_model import UniterForPreTraining  # noqa: F401
