"""The names that `uniter` offers."""

from uniter.inference.pipelines import UniterPipeline
from uniter.inference.predictor import Predictor
from uniter.inference.processor import UniterProcessor
from uniter.inference.search import CaptionSearch, PhotoSearch
from uniter.model.config import UniterConfig
from uniter.model.uniter import UniterModel
from uniter.tasks.classification import UniterForClassification
from uniter.tasks.entailment import UniterForNlvr2, UniterForVisualEntailment
from uniter.tasks.pretraining_model import UniterForPreTraining
from uniter.tasks.referring import UniterForReferringExpressions
from uniter.tasks.retrieval_model import UniterForImageTextRetrieval
from uniter.tasks.vcr import UniterForVisualCommonsenseReasoning
from uniter.tasks.vqa import UniterForVisualQuestionAnswering

__all__ = [
    "CaptionSearch",
    "PhotoSearch",
    "Predictor",
    "UniterConfig",
    "UniterForClassification",
    "UniterForImageTextRetrieval",
    "UniterForNlvr2",
    "UniterForPreTraining",
    "UniterForReferringExpressions",
    "UniterForVisualCommonsenseReasoning",
    "UniterForVisualEntailment",
    "UniterForVisualQuestionAnswering",
    "UniterModel",
    "UniterPipeline",
    "UniterProcessor",
]
