"""Builds and trains the pretraining run that a config describes."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from uniter.data.packing import Sharding
from uniter.loading import ModelParts
from uniter.loading.parts import DETECTOR_MODULES
from uniter.objectives import OBJECTIVES, PAPER_OBJECTIVES, Masking
from uniter.tasks.one_pass import MASKED_WORDS, OnePassSettings, OnePassSource
from uniter.tasks.pretraining import MixedData, PretrainingPlan, mixed_sources
from uniter.train.config import PretrainConfig
from uniter.train.engine import World
from uniter.train.evaluate import scoring_sharding
from uniter.train.log import Callback
from uniter.train.lora import add_lora
from uniter.train.output import Output
from uniter.train.run import Run, RunInputs, run_to_end

logger = logging.getLogger(__name__)

UNEVEN_GROUPS = (
    "A step's %d groups do not divide among %d ranks, so some ranks wait. "
    "Change examples_per_step or one_pass.group."
)


def pretrain(config: PretrainConfig, callback: Callback | None = None) -> Path:
    """Start or resume a run, and return the folder of its model. See `finetune` for `callback`."""
    return run_to_end(_with_recorded_mix(config), build_pretraining, callback)


def build_pretraining(
    config: PretrainConfig, world: World, inputs: RunInputs | None = None
) -> Run[PretrainingPlan]:
    """Build the model and the plan of steps. `inputs` are the config's, if they are open."""
    torch.manual_seed(config.seed)
    inputs = inputs or RunInputs(config).open()
    parts, data = inputs.adapted_parts(), []
    for name in config.data:
        as_captions = config.task_class(name).as_captions
        training = inputs.training_corpus(name, parts.checkpoint.config)
        validation = inputs.validation_corpus(name, parts.checkpoint.config)
        validation = validation and as_captions(validation)
        key, weights = config.objective_weights(name)
        objectives = [objective for objective in OBJECTIVES if weights.get(objective)]
        data.append(MixedData(name, as_captions(training), validation, objectives, key))

    stores = [store for table in inputs.tables.values() for store in table.store.stores]
    model = _with_heads(parts, data).build(stores)
    add_lora(model, inputs.parts)
    inputs.preflight({data_set.name: data_set.train for data_set in data})
    plan = PretrainingPlan(
        data,
        partial(_sources, config, world, model.config.vocab_size),
        scoring_sharding(world, config.tokens_per_pack),
        config.with_steps(sum(len(data_set.train) for data_set in data)).steps,
        config.seed,
    )
    return Run(model, parts.tokenizer, plan)


def _sources(
    config: PretrainConfig, world: World, vocab_size: int, data_set: MixedData, seed: list[int]
) -> dict[Any, float]:
    """Return what makes a data set's steps, with how often each is drawn."""
    settings, size = config.data[data_set.name], config.examples_per_step
    common = config.masking, Sharding(world.rank, world.size, config.tokens_per_pack), seed, size
    if one_pass := config.one_pass:
        if (groups := size // one_pass.group_size(size)) % world.size:
            logger.warning(UNEVEN_GROUPS, groups, world.size)
        source = OnePassSource(data_set.name, data_set.train, one_pass, *common, vocab_size)
        return {source: settings.share}
    mix, weights = settings.mix or {}, {"wra": config.wra_weight or 0}
    return {s: settings.share * mix[s.name] for s in mixed_sources(data_set, *common, weights)}


def _with_recorded_mix(config: PretrainConfig) -> PretrainConfig:
    """Let a run that began with the paper's mix, which used to be the default, end with it."""
    output = Output(config)
    recorded = output.read_record().get("config") if output.has_weights() else None
    if not recorded or recorded.get("one_pass") or config.one_pass != OnePassSettings():
        return config
    masking = Masking() if config.masking == Masking(words=MASKED_WORDS) else config.masking
    paper = {"one_pass": None, "wra_weight": OBJECTIVES["wra"].weight, "masking": masking}
    return PretrainConfig.model_validate(dict(config) | paper | {"steps": config.steps or None})


def _with_heads(parts: ModelParts, data: list[MixedData]) -> ModelParts:
    """Say in the model's config which heads it has beyond the paper's, and which stay random."""
    start = parts.checkpoint.config.task or {}
    trained = {name for data_set in data for name in data_set.objectives}
    trained |= {name for name, objective in OBJECTIVES.items() if objective.host in trained}
    listed = trained | set(start.get("objectives", ())) & set(OBJECTIVES)
    extra = sorted(name for name in listed - set(PAPER_OBJECTIVES) if OBJECTIVES[name].head)

    def is_trained(name: str, head: str) -> bool:
        is_renewed = parts.settings.new_projection and head in DETECTOR_MODULES
        was_trained = parts.checkpoint.has(head) and name not in start.get("untrained", ())
        return (was_trained and not is_renewed) or any(OBJECTIVES[n].head == head for n in trained)

    heads = {name: OBJECTIVES[name].head for name in PAPER_OBJECTIVES}
    untrained = [name for name, head in heads.items() if head and not is_trained(name, head)]
    task = {key: names for key, names in (("objectives", extra), ("untrained", untrained)) if names}
    return replace(parts, checkpoint=parts.checkpoint.with_fields(task=task or None, fusion=None))
