"""Scoring a saved model on one split, and writing its predictions."""

import logging
import shutil
from pathlib import Path
from typing import Any, get_args

import numpy as np
import xxhash

from uniter.files import write_json
from uniter.tasks.pretraining.source import Objective
from uniter.tasks.pretraining.task import Validation
from uniter.train.accounting import account_for_evaluation
from uniter.train.saved import SavedModel

logger = logging.getLogger(__name__)


def evaluate(*arguments: Any, out: str | Path | None = None, **options: Any) -> dict[str, float]:
    """Takes the arguments of `SavedModel`, on any number of ranks. Unlabelled splits score nothing.

    Args:
        out: a folder for `scores.json` and the predictions. Retrieval keeps its progress there.
    """
    saved = SavedModel(*arguments, **options)
    folder, is_main = Path(out) if out else None, saved.world.is_main
    if saved.task is None:
        has_labels = saved.corpus.store.manifest.num_classes > 0
        objectives = [o for o in get_args(Objective) if has_labels or not o.startswith("mrc")]
        scores = Validation(saved.split, saved.corpus, objectives, saved.sharding).scores(
            saved.runner
        )
    else:
        scratch = folder and folder / f".progress-{_fingerprint(saved)}"
        scores, write = saved.task.evaluate(saved.runner, scratch)
        if folder and is_main:
            logger.info("Wrote the predictions to %s", write(folder))
            if scratch and scratch.exists():
                shutil.rmtree(scratch)
    if folder and is_main:
        write_json(folder / "scores.json", scores)
    if is_main:
        logger.info("%s", account_for_evaluation(saved))
    return scores


def _fingerprint(saved: SavedModel) -> str:
    """Changes with anything that a score depends on, so that stale progress is never used."""
    corpus, checkpoint = saved.corpus, saved.checkpoint
    facts = saved.world.precision, saved.split, corpus.data.digest, checkpoint.fields
    digest = xxhash.xxh3_128(repr(facts).encode())
    for name in sorted(checkpoint.tensors):
        digest.update(checkpoint.tensors[name].float().contiguous().numpy().data)
    digest.update(corpus.text(np.arange(len(corpus))).input_ids.data)
    digest.update(np.ascontiguousarray(corpus.images).data)
    for store in corpus.store.stores:
        digest.update(store.fingerprint)
    return digest.hexdigest()
