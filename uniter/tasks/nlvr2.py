# SHIM
from uniter.tasks.entailment import (
    Nlvr2,  # noqa: F401
    UniterForNlvr2,  # noqa: F401
)
