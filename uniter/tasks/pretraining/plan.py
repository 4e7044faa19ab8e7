# SHIM
from uniter.tasks.pretraining import (
    MixedData,  # noqa: F401
    PretrainingPlan,  # noqa: F401
)
