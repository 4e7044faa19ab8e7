# SHIM
from uniter.tasks.pretraining import (
    PRETRAINING_FORMATS,  # noqa: F401
    Pretraining,  # noqa: F401
    VcrPretraining,  # noqa: F401
)
