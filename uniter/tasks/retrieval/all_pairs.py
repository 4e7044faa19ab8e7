# SHIM
from uniter.tasks.retrieval_model import AllPairs  # noqa: F401
