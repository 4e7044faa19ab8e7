# SHIM
from uniter.data.packing import (
    Packer,  # noqa: F401
    Step,  # noqa: F401
)
from uniter.tasks.task import (
    CPU_TOKENS_PER_PACK,  # noqa: F401
    SWEEP_SEQUENCES,  # noqa: F401
    Runner,  # noqa: F401
    TrainingPlan,  # noqa: F401
)
