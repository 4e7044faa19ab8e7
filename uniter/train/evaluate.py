"""Scores a saved model on one split, and writes its predictions."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.examples import ExampleTable
from uniter.data.packing import Sharding
from uniter.errors import UniterError
from uniter.files import write_json
from uniter.loading import load
from uniter.loading.self_check import KERNELS_NEED, NOT_TAKEN, fits_kernels, kernels_can_score
from uniter.loading.towers import text_embedders
from uniter.model.checkpoint import Checkpoint
from uniter.model.encoder import encoder_of
from uniter.ops.devices import Precision
from uniter.tasks.pretraining import Pretraining, VcrPretraining
from uniter.tasks.registry import task_name
from uniter.tasks.task import CPU_TOKENS_PER_PACK, Task
from uniter.train.accounting import account_for_evaluation
from uniter.train.checks import Findings
from uniter.train.checks.texts import check_tokenizer, check_words
from uniter.train.config import TOKENS_PER_PACK
from uniter.train.engine import World

logger = logging.getLogger(__name__)

Features = str | Path | Sequence[str | Path] | None


class Evaluation(NamedTuple):
    """A saved model in float32 on the CPU, and its task on one split of `data`."""

    model: Any
    task: Task
    data: ExampleData
    checkpoint: Checkpoint
    world: World


def evaluate(
    model: str | Path,
    examples: str | Path,
    features: Features = None,
    split: str = "test",
    task: str | None = None,
    tokenizer: str | None = None,
    precision: Precision | None = None,
    allow_other_detector: bool = False,
    shortlist: int | None = None,
    kernels: bool | None = None,
    *,
    out: str | Path | None = None,
) -> dict[str, float]:
    """Return a model's scores on a split, on any number of ranks. Without labels there are none.

    Args:
        model: a folder, a hub id, or a file of the original code.
        features: none for a model of ready vectors, and for VCR up to two stores.
        task: by default the model's own. A pretrained model can also do "retrieval", zero-shot.
        shortlist: for a contrastive retrieval model, in place of its own. 0 scores all pairs.
        kernels: whether to use the Triton kernels, once they have passed the self-check. By
            default they are used wherever they fit.
        out: a folder for `scores.json` and the predictions. Retrieval keeps its progress there.
    """
    options = split, task, tokenizer, precision, allow_other_detector, shortlist
    opened = open_evaluation(model, examples, features, *options)
    world, config = opened.world, opened.model.config
    if kernels and not fits_kernels(config, world.device, world.dtype):
        logger.warning(NOT_TAKEN, "kernels", KERNELS_NEED)
    if kernels is not False and kernels_can_score(config, world.device, world.dtype):
        encoder_of(opened.model).use_kernels()
    runner = world.runner(opened.model.to(world.device, world.dtype))
    scratch = Path(out, f".progress-{_fingerprint(opened, split)}") if out else None
    scores, write = opened.task.evaluate(runner, scratch)
    if not world.is_main:
        return scores
    if out and write:
        logger.info("Wrote the predictions to %s", write(Path(out)))
    if scratch and scratch.exists():
        shutil.rmtree(scratch)
    if out:
        write_json(Path(out, "scores.json"), scores)
    logger.info("%s", account_for_evaluation(opened.task, opened.data))
    return scores


def open_evaluation(
    model: str | Path,
    examples: str | Path,
    features: Features = None,
    split: str = "test",
    task: str | None = None,
    tokenizer: str | None = None,
    precision: Precision | None = None,
    allow_other_detector: bool = False,
    shortlist: int | None = None,
) -> Evaluation:
    """Open a saved model on a split. The arguments are those of `evaluate`."""
    stores = [features] if isinstance(features, str | Path) else features or []
    world = World(precision)
    parts = load(
        model, bool(stores), tokenizer=tokenizer, allow_other_detector=allow_other_detector
    )
    Findings(check_tokenizer(parts)).enforce()
    parts = parts.trained(task)
    if parts.task is Pretraining and "answer_choices" in ExampleTable(Path(examples)).columns:
        parts = parts.with_task(VcrPretraining)

    config = parts.checkpoint.config
    settings: dict[str, Any] = {"name": task or task_name(config), "score_prefix": split}
    if shortlist is not None:
        if shortlist < 0 or (shortlist and not (config.task or {}).get("contrastive")):
            raise UniterError(
                "A shortlist is a number from 0 up, and needs a retrieval model that was "
                "finetuned with task.contrastive=true."
            )
        settings["shortlist"] = shortlist

    required = replace(parts.task.required, vectors=config.vector_names)
    data = ExampleData(Path(examples), list(map(Path, stores)), parts.tokenizer, required)
    data.embedders = text_embedders(config)
    corpus = Corpus(data, data.rows(split), parts.task.max_wordpieces(config))
    Findings(check_words(corpus, split)).enforce()
    built = parts.build(data.store.stores)
    opened = parts.task.from_config(built.config, corpus, scoring_sharding(world), **settings)
    return Evaluation(built, opened, data, parts.checkpoint, world)


def scoring_sharding(world: World, max_tokens: int = TOKENS_PER_PACK) -> Sharding:
    """Return how scoring divides its work among ranks and packs."""
    tokens = min(max_tokens, CPU_TOKENS_PER_PACK) if world.device.type == "cpu" else max_tokens
    return Sharding(world.rank, world.size, tokens)


def _fingerprint(opened: Evaluation, split: str) -> str:
    """Hash everything that a score depends on, so that stale progress is never used."""
    corpus, checkpoint = opened.task.corpus, opened.checkpoint
    facts = opened.world.precision, split, opened.data.digest, checkpoint.fields
    digest = xxhash.xxh3_128(repr(facts).encode())
    for name in sorted(checkpoint.tensors):
        digest.update(checkpoint.tensors[name].float().contiguous().numpy().data)
    digest.update(corpus.text(np.arange(len(corpus))).input_ids.data)
    digest.update(np.ascontiguousarray(corpus.images).data)
    for store in opened.data.store.stores:
        digest.update(store.fingerprint)
    return digest.hexdigest()
