"""Builds and trains the finetuning run that a config describes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uniter.data.example_data import ExampleData
from uniter.data.packing import Sharding
from uniter.data.vectors import VectorColumn, vector_names
from uniter.errors import UniterError
from uniter.loading.towers import text_embedders
from uniter.model.checkpoint import Checkpoint
from uniter.tasks.finetuning.labels import with_more_labels
from uniter.tasks.finetuning.task import FinetuningPlan
from uniter.tasks.registry import TASKS, trained_task
from uniter.tasks.task import TaskSettings
from uniter.tasks.vqa import OFFICIAL_COUNT, VqaSettings
from uniter.train.config import FinetuneConfig
from uniter.train.engine import World
from uniter.train.evaluate import scoring_sharding
from uniter.train.log import Callback
from uniter.train.lora import add_lora
from uniter.train.output import FIRST_RULES, Output
from uniter.train.probe import probe_fields, start_from_baseline
from uniter.train.run import Run, RunInputs, run_to_end


def finetune(config: FinetuneConfig, callback: Callback | None = None) -> Path:
    """Start or resume the run in `config.output`, and return the folder of its model.

    Args:
        callback: gets each line of the log, on the main rank. It ends the run by returning True.
    """
    if isinstance(task := config.task, VqaSettings) and Output(config).data_rules() == FIRST_RULES:
        recorded = {"min_answer_count": task.min_answer_count or OFFICIAL_COUNT}
        config = config.model_copy(update={"task": task.model_copy(update=recorded)})
    return run_to_end(config, _build_from_baseline if config.probe else build_finetuning, callback)


def _build_from_baseline(config: FinetuneConfig, world: World) -> Run[FinetuningPlan]:
    """Also do the slow part, which `uniter check` leaves out: embed texts and fit the probe."""
    run = build_finetuning(config, world)
    start_from_baseline(config, run.model, run.plan.train, world)
    return run


def build_finetuning(
    config: FinetuneConfig, world: World, inputs: RunInputs | None = None
) -> Run[FinetuningPlan]:
    """Build the model and the plan of steps. `inputs` are the config's, if they are open."""
    torch.manual_seed(config.seed)
    task = config.task_class()
    if not config.has_features and task.needs_encoder:
        raise UniterError("data.features is missing. Name a feature store.")
    if not (config.has_features or config.fusion or config.model.checkpoint):
        raise UniterError(
            "data.features is missing. Name a feature store, or set fusion.name to train on ready "
            "vectors."
        )
    inputs = inputs or RunInputs(config).open()
    [(name, data)] = inputs.tables.items()
    rows = task.training_rows(data, config.data.train_split)
    checkpoint, settings = _with_head(config, inputs, data, rows)
    data.required = replace(data.required, vectors=checkpoint.config.vector_names)
    data.embedders = text_embedders(checkpoint.config)
    model = replace(inputs.parts, checkpoint=checkpoint).build(data.store.stores)
    add_lora(model, inputs.parts)

    corpus = inputs.training_corpus(name, model.config, rows)
    held_out = inputs.validation_corpus(name, model.config)
    inputs.preflight({name: corpus}, held_out)
    sharding = Sharding(world.rank, world.size, config.tokens_per_pack)
    scoring = scoring_sharding(world, config.tokens_per_pack)
    validation = task(settings, model.config, held_out, scoring) if held_out else None
    training = task(settings, model.config, corpus, sharding)
    plan = FinetuningPlan(training, validation, config.examples_per_step, config.seed)
    return Run(model, inputs.tokenizer, plan)


def _with_head(
    config: FinetuneConfig, inputs: RunInputs, data: ExampleData, rows: np.ndarray
) -> tuple[Checkpoint, TaskSettings]:
    """Return the start model with a head that can learn `rows`, and that head's settings.

    A model of the same task and fusion keeps its head, which gains the labels that are new.
    """
    settings, task, checkpoint = config.task, config.task_class(), inputs.parts.checkpoint
    fusion = _fusion_field(config, checkpoint, data, rows)
    keeps_head = (
        trained_task(checkpoint) == settings.name
        and (fusion is None or _design(fusion) == _design(checkpoint.config.fusion or {}))
        and not (config.model.new_head or config.probe)
        # A baseline reads the features themselves, so it is of no use with another detector's.
        and not (config.model.new_projection and "text_towers" in (checkpoint.config.task or {}))
    )
    if not inputs.uses_first_rules:
        stored = checkpoint.fields.get("task") if keeps_head else None
        settings = task.with_defaults(settings, data, rows, stored or {})
    if keeps_head:
        checkpoint = task.adapt(checkpoint)
        settings = _with_structure_of(checkpoint, settings)
        known = checkpoint.config.labels
        if not inputs.uses_first_rules and (new := task.new_labels(settings, data, rows, known)):
            checkpoint = with_more_labels(checkpoint, task.model_class, new)
    else:
        checkpoint = task.adapt(
            checkpoint.without("fusion", "probe", *task.model_class.head_modules)
        )
        blank = {"task": None, "problem_type": None, "fusion": fusion}
        checkpoint = checkpoint.with_fields(**blank | task.new_head_fields(settings, data, rows))
    # A path would mean nothing wherever the model goes next.
    portable = {key: value for key, value in settings if not isinstance(value, Path)}
    portable |= probe_fields(config, data, rows) if config.probe else {}
    return checkpoint.with_fields(task=(checkpoint.config.task or {}) | portable), settings


def _fusion_field(
    config: FinetuneConfig, checkpoint: Checkpoint, data: ExampleData, rows: np.ndarray
) -> dict[str, Any] | None:
    """Return what the model's config says of the run's fusion, if it has one."""
    if config.fusion is None:
        return None
    has_encoder = config.has_features
    names = config.fusion.vectors or ([] if has_encoder else vector_names(data))
    if not (has_encoder or names):
        raise UniterError(
            f"{data} has no ready vectors. Import some with `--vector`, or set data.features."
        )
    units = {name: VectorColumn(data, name, rows).units() for name in names}
    return config.fusion.as_field(units, checkpoint.config.hidden_size if has_encoder else None)


def _design(fusion: dict[str, Any]) -> dict[str, Any]:
    """Return a fusion's field without the vectors' units, which depend on the training data."""
    return fusion | {"vectors": [vector["name"] for vector in fusion.get("vectors", [])]}


def _with_structure_of(checkpoint: Checkpoint, settings: TaskSettings) -> TaskSettings:
    """Take the settings that shape a kept head from its checkpoint, and refuse any others.

    Those that were chosen for it stay too, unless the config has its own.
    """
    stored = checkpoint.fields.get("task") or {}
    shape = {key: stored[key] for key in TASKS[settings.name].structure if key in stored}
    for key in shape.keys() & settings.model_fields_set:
        if shape[key] != getattr(settings, key):
            raise UniterError(
                f"The head in {checkpoint.source} has task.{key}={shape[key]}. "
                "Use that, or set model.new_head=true."
            )
    chosen = ["default_text", *["threshold"] * ("probe" in stored)]
    kept = {key: stored[key] for key in chosen if key in stored.keys() - settings.model_fields_set}
    return settings.model_copy(update=shape | kept)
