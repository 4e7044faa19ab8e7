"""The training and validation corpora that a config names."""

import logging

from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.data.dataset import RequiredColumns
from uniter.data.example_data import ExampleData
from uniter.data.examples import canonical_split
from uniter.data.packing import Sharding
from uniter.errors import UniterError
from uniter.tasks.steps import CPU_TOKENS_PER_PACK
from uniter.train.config import TOKENS_PER_PACK, DataSettings, TrainConfig
from uniter.train.data_rules import FIRST, data_rules
from uniter.train.engine import World

logger = logging.getLogger(__name__)


def open_data(
    config: TrainConfig,
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerBase | None,
    required: RequiredColumns,
) -> ExampleData:
    """Open one of a run's data sets, with the splits that the run began with."""
    data = ExampleData(settings.examples, settings.features, tokenizer, required)
    if data_rules(config) == FIRST:
        data.keep_splits_as_stored()
    return data


def validation_corpus(data: ExampleData, settings: DataSettings, room: int) -> Corpus | None:
    """Only the default split may be absent, and then the log says so."""
    split = settings.validation_split
    if split is None:
        return None
    if "validation_split" not in settings.model_fields_set and split not in data.splits:
        logger.warning("%s has no val split, so there is no validation on it", data)
        return None
    if canonical_split(split) in map(canonical_split, settings.train_split):
        raise UniterError(
            f"The split {split} of {data} is both trained and validated on. "
            "Name another validation_split, or null."
        )
    return Corpus(data, data.rows(split), room)


def scoring_sharding(world: World, max_tokens: int = TOKENS_PER_PACK) -> Sharding:
    tokens = min(max_tokens, CPU_TOKENS_PER_PACK) if world.device.type == "cpu" else max_tokens
    return Sharding(world.rank, world.size, tokens)
