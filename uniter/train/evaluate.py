"""Scoring a saved model on one split, and writing its predictions."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import xxhash

from uniter.data.corpus import Corpus, ExampleData, Needs
from uniter.errors import UniterError
from uniter.files import write_json
from uniter.model.checkpoint import Checkpoint
from uniter.ops.precision import Precision
from uniter.tasks.pretraining.model import UniterForPreTraining
from uniter.tasks.pretraining.source import Objective
from uniter.tasks.pretraining.task import Validation
from uniter.tasks.registry import TASKS, trained_task
from uniter.tasks.task import Share
from uniter.train.config import TOKENS_PER_PACK, ModelSettings
from uniter.train.engine import World
from uniter.train.start import build_model, load_start, room_for_wordpieces

logger = logging.getLogger(__name__)

PRETRAINING = "pretraining"
CPU_TOKENS_PER_PACK = 4096  # a pack's activations then stay in the cache


def evaluate(
    model: str | Path,
    examples: str | Path,
    features: str | Path | Sequence[str | Path],
    split: str = "test",
    out: str | Path | None = None,
    task: str | None = None,
    tokenizer: str | None = None,
    precision: Precision | None = None,
    allow_other_detector: bool = False,
) -> dict[str, float]:
    """Returns the scores, of which a split without labels has none. Any number of ranks may call.

    Args:
        out: a folder for `scores.json` and the predictions. Retrieval keeps its progress there.
        task: by default the model's own. A pretrained model can also do "retrieval", zero-shot.
    """
    settings = ModelSettings(
        checkpoint=str(model), tokenizer=tokenizer, allow_other_detector=allow_other_detector
    )
    world = World(precision)
    checkpoint, vocabulary = load_start(settings)
    name = task or trained_task(checkpoint) or PRETRAINING
    if name != PRETRAINING and name not in TASKS:
        raise UniterError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
    task_class = TASKS.get(name)
    model_class = task_class.model_class if task_class else UniterForPreTraining
    if task_class:
        task_class.extend_tokenizer(vocabulary)
        checkpoint = model_class.adapt(checkpoint).without("region_classifier")
    head = task_class.model_class.head_modules[0] if task_class else "itm_output"
    if not checkpoint.has(head) or (
        name != "retrieval" and trained_task(checkpoint) not in (name, None)
    ):
        raise UniterError(f"{model} has no trained head for {name}. Train one first.")

    stores = [features] if isinstance(features, str | Path) else features
    needs = task_class.needs if task_class else Needs()
    data = ExampleData(Path(examples), list(map(Path, stores)), vocabulary, needs)
    room = room_for_wordpieces(checkpoint.config, needs.texts_per_sequence)
    corpus = Corpus(data, data.rows(split), room)
    network = build_model(model_class, checkpoint, vocabulary, settings, data.store.stores)
    runner = world.runner(network.to(world.device, world.dtype))
    tokens = CPU_TOKENS_PER_PACK if world.device.type == "cpu" else TOKENS_PER_PACK
    share = Share(world.rank, world.size, tokens)

    folder = Path(out) if out else None
    if task_class is None:
        has_labels = data.store.manifest.num_classes > 0
        objectives = [o for o in get_args(Objective) if has_labels or not o.startswith("mrc")]
        scores = Validation(split, corpus, objectives, share).scores(runner)
    else:
        stored = (checkpoint.fields.get("task") or {}).items()
        known = {key: value for key, value in stored if key in task_class.structure}
        job = task_class(task_class.Settings(name=name, **known), network.config, corpus, share)
        scratch = folder and folder / f".progress-{_fingerprint(checkpoint, corpus, world)}"
        scores, write = job.evaluate(runner, scratch)
        if folder and world.is_main:
            logger.info("Wrote the predictions to %s", write(folder))
            if scratch and scratch.exists():
                shutil.rmtree(scratch)
    if folder and world.is_main:
        write_json(folder / "scores.json", scores)
    return scores


def _fingerprint(checkpoint: Checkpoint, corpus: Corpus, world: World) -> str:
    """Changes with anything that a score depends on, so that stale progress is never used."""
    digest = xxhash.xxh3_128(f"{world.precision} {checkpoint.fields}".encode())
    for name in sorted(checkpoint.tensors):
        digest.update(checkpoint.tensors[name].float().numpy().data)
    digest.update(corpus.text(np.arange(len(corpus))).input_ids.data)
    for store in corpus.store.stores:
        digest.update(store.fingerprint)
    digest.update(corpus.images.data)
    return digest.hexdigest()
