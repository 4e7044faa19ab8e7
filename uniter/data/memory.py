# SHIM
from uniter.data.dataset import (
    MemoryData,  # noqa: F401
    MemoryStore,  # noqa: F401
    listed,  # noqa: F401
)
