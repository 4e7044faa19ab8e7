"""Pretrain and finetune UNITER vision-language models."""

import gc
import sys
from pathlib import Path

# Under `python -m uniter`, sys.argv[0] is still "-m" while this file runs.
_program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else sys.argv[0]

if Path(_program).name == "uniter":
    # torch and transformers make most of a million objects, which stay. Searching them all for
    # garbage, again and again while they load, is a large part of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
else:
    # These imports register the models with transformers' Auto classes. They take seconds, which
    # `uniter --help` and `uniter import` must not pay.
    from uniter.inference.pipelines import UniterPipeline
    from uniter.inference.predictor import Predictor
    from uniter.inference.processor import UniterProcessor
    from uniter.inference.search import CaptionSearch, PhotoSearch
    from uniter.model.config import UniterConfig
    from uniter.model.uniter import UniterModel
    from uniter.tasks.classification import UniterForClassification
    from uniter.tasks.nlvr2 import UniterForNlvr2
    from uniter.tasks.pretraining.model import UniterForPreTraining
    from uniter.tasks.referring import UniterForReferringExpressions
    from uniter.tasks.retrieval.model import UniterForImageTextRetrieval
    from uniter.tasks.snli_ve import UniterForVisualEntailment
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
