"""Pretraining from a config."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.packing import Sharding
from uniter.data.store import FeatureStore
from uniter.loading import ModelParts, load
from uniter.objectives import OBJECTIVES, PAPER_OBJECTIVES
from uniter.tasks.pretraining.model import UniterForPreTraining
from uniter.tasks.pretraining.plan import MixedData, PretrainingPlan
from uniter.train.checks.quick import preflight
from uniter.train.checks.texts import check_tokenizer
from uniter.train.config import PretrainConfig
from uniter.train.engine import World
from uniter.train.run import run_to_end
from uniter.train.splits import open_data, scoring_sharding, validation_corpus


def pretrain(config: PretrainConfig) -> Path:
    """Start, resume or recognise as finished the run in `config.output`. Returns its model."""
    return run_to_end(config, build_pretraining)


def build_pretraining(
    config: PretrainConfig, world: World, checked: Mapping[str, ExampleData] | None = None
) -> tuple[UniterForPreTraining, PreTrainedTokenizerBase | None, PretrainingPlan]:
    """`checked` is each data set, if it has been opened and checked already."""
    torch.manual_seed(config.seed)
    parts = load(config.model)
    findings = list(check_tokenizer(parts))
    for settings in config.data.values():
        parts = parts.with_task(settings.task, settings.task.adapt(parts.checkpoint))

    data, stores = [], list[FeatureStore]()
    for name, settings in config.data.items():
        task = settings.task
        table = (
            checked[name]
            if checked
            else open_data(config, settings, parts.tokenizer, task.required)
        )
        room = task.max_wordpieces(parts.checkpoint.config)
        training = Corpus(table, table.rows(settings.train_split), min(config.max_wordpieces, room))
        validation = validation_corpus(table, settings, room)
        validation = validation and task.as_captions(validation)
        data.append(MixedData(name, task.as_captions(training), validation, settings.mix))
        stores += table.store.stores

    model = _with_heads(parts, data).build(stores)
    if not checked:
        preflight(config, {data_set.name: data_set.train for data_set in data}, findings)
    plan = PretrainingPlan(
        data,
        Sharding(world.rank, world.size, config.tokens_per_pack),
        scoring_sharding(world, config.tokens_per_pack),
        config.steps,
        config.examples_per_step,
        config.seed,
        weights={"wra": config.wra_weight},
    )
    return model, parts.tokenizer, plan


def _with_heads(parts: ModelParts, data: list[MixedData]) -> ModelParts:
    """Have the config name the objectives beyond the paper's, whose heads the model then has."""
    trained = {name for data_set in data for name in data_set.objectives}
    trained |= {name for name, objective in OBJECTIVES.items() if objective.host in trained}
    trained |= set((parts.checkpoint.config.task or {}).get("objectives", ())) & set(OBJECTIVES)
    extra = sorted(trained - set(PAPER_OBJECTIVES))
    task = {"objectives": extra} if extra else None
    return replace(parts, checkpoint=parts.checkpoint.with_fields(task=task, fusion=None))
