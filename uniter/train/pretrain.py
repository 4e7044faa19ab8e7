"""Builds and trains the pretraining run that a config describes."""

from dataclasses import replace
from pathlib import Path

import torch

from uniter.data.packing import Sharding
from uniter.loading import ModelParts
from uniter.objectives import OBJECTIVES, PAPER_OBJECTIVES
from uniter.tasks.pretraining import MixedData, PretrainingPlan
from uniter.train.config import PretrainConfig
from uniter.train.engine import World
from uniter.train.evaluate import scoring_sharding
from uniter.train.log import Callback
from uniter.train.lora import add_lora
from uniter.train.run import Run, RunInputs, run_to_end


def pretrain(config: PretrainConfig, callback: Callback | None = None) -> Path:
    """Start or resume a run, and return the folder of its model. See `finetune` for `callback`."""
    return run_to_end(config, build_pretraining, callback)


def build_pretraining(
    config: PretrainConfig, world: World, inputs: RunInputs | None = None
) -> Run[PretrainingPlan]:
    """Build the model and the plan of steps. `inputs` are the config's, if they are open."""
    torch.manual_seed(config.seed)
    inputs = inputs or RunInputs(config).open()
    parts, data = inputs.adapted_parts(), []
    for name, settings in config.data.items():
        as_captions = config.task_class(name).as_captions
        training = inputs.training_corpus(name, parts.checkpoint.config)
        validation = inputs.validation_corpus(name, parts.checkpoint.config)
        validation = validation and as_captions(validation)
        data.append(MixedData(name, as_captions(training), validation, settings.mix))

    stores = [store for table in inputs.tables.values() for store in table.store.stores]
    model = _with_heads(parts, data).build(stores)
    add_lora(model, inputs.parts)
    inputs.preflight({data_set.name: data_set.train for data_set in data})
    plan = PretrainingPlan(
        data,
        Sharding(world.rank, world.size, config.tokens_per_pack),
        scoring_sharding(world, config.tokens_per_pack),
        config.with_steps(sum(len(data_set.train) for data_set in data)).steps,
        config.examples_per_step,
        config.seed,
        weights={"wra": config.wra_weight},
    )
    return Run(model, parts.tokenizer, plan)


def _with_heads(parts: ModelParts, data: list[MixedData]) -> ModelParts:
    """List the objectives beyond the paper's in the model's config, so that it has their heads."""
    trained = {name for data_set in data for name in data_set.objectives}
    trained |= {name for name, objective in OBJECTIVES.items() if objective.host in trained}
    trained |= set((parts.checkpoint.config.task or {}).get("objectives", ())) & set(OBJECTIVES)
    extra = sorted(trained - set(PAPER_OBJECTIVES))
    task = {"objectives": extra} if extra else None
    return replace(parts, checkpoint=parts.checkpoint.with_fields(task=task, fusion=None))
