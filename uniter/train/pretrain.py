"""Pretraining from a config."""

from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData, RequiredColumns
from uniter.tasks import vcr
from uniter.tasks.pretraining.model import UniterForPreTraining
from uniter.tasks.pretraining.task import DataSet, Pretraining
from uniter.tasks.task import Sharding
from uniter.train.checks.quick import preflight
from uniter.train.checks.texts import check_tokenizer
from uniter.train.config import MixedDataSettings, PretrainConfig
from uniter.train.engine import World
from uniter.train.run import run_to_end
from uniter.train.saved import scoring_sharding
from uniter.train.splits import open_data, validation_corpus
from uniter.train.start import build_model, load_start, room_for_wordpieces


def pretrain(config: PretrainConfig) -> Path:
    """Start, resume or recognise as finished the run in `config.output`. Returns its model."""
    return run_to_end(config, build_pretraining)


def build_pretraining(
    config: PretrainConfig, world: World, checked: Mapping[str, ExampleData] | None = None
) -> tuple[UniterForPreTraining, PreTrainedTokenizerBase, Pretraining]:
    """`checked` is each data set, if it has been opened and checked already."""
    torch.manual_seed(config.seed)
    checkpoint, tokenizer = load_start(config.model)
    assert tokenizer
    findings = list(check_tokenizer(config.model, checkpoint, tokenizer))
    if any(settings.format == "vcr" for settings in config.data.values()):
        checkpoint = vcr.make_room(checkpoint)
        vcr.Vcr.extend_tokenizer(tokenizer)

    data = []
    for name, settings in config.data.items():
        required = required_columns(settings)
        table = checked[name] if checked else open_data(config, settings, tokenizer, required)
        room = room_for_wordpieces(checkpoint.config, required.texts_per_sequence)
        training = Corpus(table, table.rows(settings.train_split), min(config.max_wordpieces, room))
        validation = validation_corpus(table, settings, room)
        if settings.format == "vcr":
            training = vcr.with_true_choices(training)
            validation = validation and vcr.with_true_choices(validation)
        data.append(DataSet(name, training, validation, settings.mix))

    stores = [store for each in data for store in each.train.store.stores]
    checkpoint = checkpoint.with_fields(task=None, fusion=None)
    model = build_model(UniterForPreTraining, checkpoint, tokenizer, config.model, stores)
    if not checked:
        preflight(config, {each.name: each.train for each in data}, findings)
    sharding = Sharding(world.rank, world.size, config.tokens_per_pack)
    scoring = scoring_sharding(world, config.tokens_per_pack)
    task = Pretraining(
        data,
        sharding,
        scoring,
        config.steps,
        config.examples_per_step,
        config.seed,
        config.wra_weight,
    )
    return model, tokenizer, task


def required_columns(settings: MixedDataSettings) -> RequiredColumns:
    return vcr.Vcr.required if settings.format == "vcr" else RequiredColumns()
