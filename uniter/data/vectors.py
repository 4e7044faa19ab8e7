# SHIM
from uniter.data.corpus import (
    VectorColumn,  # noqa: F401
    vector_names,  # noqa: F401
)
