# SHIM
from uniter.tasks.retrieval import Retrieval  # noqa: F401
