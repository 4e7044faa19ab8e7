"""Pretraining from a config, and scoring a pretrained model."""

import logging
from pathlib import Path
from typing import get_args

import torch
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import CaptionedImages, Corpus
from uniter.errors import UniterError
from uniter.model.config import UniterConfig
from uniter.ops.precision import Precision
from uniter.tasks.pretraining.model import UniterForPreTraining
from uniter.tasks.pretraining.source import Objective
from uniter.tasks.pretraining.task import DataSet, Pretraining, evaluations
from uniter.tasks.task import Share
from uniter.train.config import PretrainConfig
from uniter.train.engine import World
from uniter.train.evaluation import evaluate
from uniter.train.loop import train
from uniter.train.output import Output
from uniter.train.start import check_features, load_model, load_tokenizer, open_tokenizer

logger = logging.getLogger(__name__)


def pretrain(config: PretrainConfig) -> Path:
    """Start, resume or recognise as finished the run in `config.output`. Returns its model."""
    output = Output(config)
    output.check_recipe()
    if output.model.exists():
        logger.warning("This run has finished already. Its model is in %s", output.model)
        return output.model
    world = World(config.precision, config.deepspeed)
    train(config, world, *build_pretraining(config, world))
    return output.model


def build_pretraining(
    config: PretrainConfig, world: World
) -> tuple[UniterForPreTraining, PreTrainedTokenizerBase, Pretraining]:
    tokenizer = load_tokenizer(config.model)
    tables = {
        name: CaptionedImages(settings.examples, settings.features, tokenizer)
        for name, settings in config.data.items()
    }
    torch.manual_seed(config.seed)
    stores = [table.store for table in tables.values()]
    model = load_model(UniterForPreTraining, config.model, tokenizer, stores)
    room = _room_for_wordpieces(model.config)

    data = []
    for name, settings in config.data.items():
        table, split = tables[name], settings.validation_split
        if split == "val" and split not in table.splits:
            if "validation_split" in settings.model_fields_set:
                raise UniterError(f"{table.path} has no val split. Set validation_split: null.")
            logger.warning("%s has no val split, so %s is not validated", table.path, name)
            split = None
        training = Corpus(table, settings.train_split, min(config.max_wordpieces, room))
        data.append(
            DataSet(name, training, Corpus(table, split, room) if split else None, settings.mix)
        )
    share = Share(world.rank, world.size, config.tokens_per_pack)
    task = Pretraining(
        data, share, config.steps, config.examples_per_step, config.seed, config.wra_weight
    )
    return model, tokenizer, task


def score_pretrained(
    source: str | Path,
    examples: Path,
    features: Path,
    split: str = "test",
    precision: Precision | None = None,
) -> dict[str, float]:
    """Each objective's loss and accuracy for a saved model, on one split."""
    world = World(precision)
    model = UniterForPreTraining.from_pretrained(source).to(world.device, world.dtype)
    table = CaptionedImages(examples, features, open_tokenizer(str(source)))
    check_features(model.config, table.store, str(source), classes=True)
    corpus = Corpus(table, split, _room_for_wordpieces(model.config))
    has_labels = table.store.manifest.num_classes > 0
    objectives = [o for o in get_args(Objective) if has_labels or not o.startswith("mrc")]
    share = Share(world.rank, world.size, PretrainConfig.model_fields["tokens_per_pack"].default)
    with torch.no_grad():
        return evaluate(world, model.pack_outputs, evaluations(split, corpus, objectives, share))


def _room_for_wordpieces(config: UniterConfig) -> int:
    return config.max_position_embeddings - 2
