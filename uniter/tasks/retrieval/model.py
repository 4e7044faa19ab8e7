# SHIM
from uniter.tasks.retrieval_model import UniterForImageTextRetrieval  # noqa: F401
