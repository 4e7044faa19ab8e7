"""Finetuning from a config."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.packing import Sharding
from uniter.data.vectors import VectorColumn, vector_names
from uniter.errors import UniterError
from uniter.loading import load
from uniter.model.checkpoint import Checkpoint
from uniter.tasks.finetuning.labels import with_more_labels
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.plan import FinetuningPlan
from uniter.tasks.registry import TASKS, trained_task
from uniter.tasks.task import TaskSettings
from uniter.tasks.vqa import OFFICIAL_COUNT, VqaSettings
from uniter.train.checks.quick import preflight
from uniter.train.checks.texts import check_tokenizer, check_words
from uniter.train.config import FinetuneConfig
from uniter.train.data_rules import FIRST, data_rules
from uniter.train.engine import World
from uniter.train.run import run_to_end
from uniter.train.splits import open_data, scoring_sharding, validation_corpus


def finetune(config: FinetuneConfig) -> Path:
    """Start, resume or recognise as finished the run in `config.output`. Returns its model."""
    if isinstance(task := config.task, VqaSettings) and data_rules(config) == FIRST:
        least = {"min_answer_count": task.min_answer_count or OFFICIAL_COUNT}  # as it was recorded
        config = config.model_copy(update={"task": task.model_copy(update=least)})
    return run_to_end(config, build_finetuning)


def build_finetuning(
    config: FinetuneConfig, world: World, checked: ExampleData | None = None
) -> tuple[UniterForTask, PreTrainedTokenizerBase | None, FinetuningPlan]:
    """`checked` is the data, if it has been opened and checked already."""
    torch.manual_seed(config.seed)
    task_class, has_features = TASKS[config.task.name], bool(config.data.features)
    if not has_features and task_class.needs_encoder:
        raise UniterError("data.features is missing. Name a feature store.")
    if not (has_features or config.fusion or config.model.checkpoint):
        raise UniterError(
            "data.features is missing. Name a feature store, or set fusion.name to train on ready "
            "vectors."
        )
    parts = load(config.model, has_features)
    findings = list(check_tokenizer(parts))
    parts = parts.with_task(task_class)
    data = checked or open_data(config, config.data, parts.tokenizer, task_class.required)
    rows = task_class.training_rows(data, config.data.train_split)
    checkpoint, settings = _with_head(parts.checkpoint, config, data, rows)
    data.required = replace(data.required, vectors=checkpoint.config.vector_names)
    model = replace(parts, checkpoint=checkpoint).build(data.store.stores)

    room = task_class.max_wordpieces(model.config)
    sharding = Sharding(world.rank, world.size, config.tokens_per_pack)
    corpus = Corpus(data, rows, min(config.max_wordpieces, room))
    held_out = validation_corpus(data, config.data, room)
    if not checked:
        findings += check_words(held_out, "validation") if held_out else []
        preflight(config, {"data": corpus}, findings)
    scoring = scoring_sharding(world, config.tokens_per_pack)
    validation = task_class(settings, model.config, held_out, scoring) if held_out else None
    training = task_class(settings, model.config, corpus, sharding)
    return (
        model,
        parts.tokenizer,
        FinetuningPlan(training, validation, config.examples_per_step, config.seed),
    )


def _with_head(
    checkpoint: Checkpoint, config: FinetuneConfig, data: ExampleData, rows: np.ndarray
) -> tuple[Checkpoint, TaskSettings]:
    """A checkpoint of the same task keeps its head, unless another fusion is named.

    The head gains the labels that are new in `rows`.
    """
    settings, task_class = config.task, TASKS[config.task.name]
    model_class, is_current = task_class.model_class, data_rules(config) != FIRST
    fusion = _fusion_field(config, checkpoint, data, rows)
    same_fusion = fusion is None or _design(fusion) == _design(checkpoint.config.fusion or {})
    keeps = trained_task(checkpoint) == settings.name and same_fusion and not config.model.new_head
    if is_current:
        stored = checkpoint.fields.get("task") if keeps else None
        settings = task_class.with_defaults(settings, data, rows, stored or {})
    if keeps:
        checkpoint = task_class.adapt(checkpoint)
        settings = _with_structure_of(checkpoint, settings)
        known = checkpoint.config.labels
        if is_current and (new := task_class.new_labels(settings, data, rows, known)):
            checkpoint = with_more_labels(checkpoint, model_class, new)
    else:
        checkpoint = task_class.adapt(checkpoint.without("fusion", *model_class.head_modules))
        blank = {"task": None, "problem_type": None, "fusion": fusion}
        checkpoint = checkpoint.with_fields(
            **blank | task_class.new_head_fields(settings, data, rows)
        )
    # A path would mean nothing wherever the model goes next.
    own = {key: value for key, value in settings if not isinstance(value, Path)}
    return checkpoint.with_fields(task=(checkpoint.config.task or {}) | own), settings


def _fusion_field(
    config: FinetuneConfig, checkpoint: Checkpoint, data: ExampleData, rows: np.ndarray
) -> dict[str, Any] | None:
    if config.fusion is None:
        return None
    has_encoder = bool(config.data.features)
    names = config.fusion.vectors or ([] if has_encoder else vector_names(data))
    if not (has_encoder or names):
        raise UniterError(
            f"{data} has no ready vectors. Import some with `--vector`, or set data.features."
        )
    units = {name: VectorColumn(data, name, rows).units() for name in names}
    return config.fusion.as_field(units, checkpoint.config.hidden_size if has_encoder else None)


def _design(fusion: dict[str, Any]) -> dict[str, Any]:
    """Without the vectors' units, which depend on the training data."""
    return fusion | {"vectors": [each["name"] for each in fusion.get("vectors", [])]}


def _with_structure_of(checkpoint: Checkpoint, settings: TaskSettings) -> TaskSettings:
    stored = checkpoint.fields.get("task") or {}
    shape = {key: stored[key] for key in TASKS[settings.name].structure if key in stored}
    for key in shape.keys() & settings.model_fields_set:
        if shape[key] != getattr(settings, key):
            raise UniterError(
                f"The head in {checkpoint.source} has task.{key}={shape[key]}. "
                "Use that, or set model.new_head=true."
            )
    return settings.model_copy(update=shape)
