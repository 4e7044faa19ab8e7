from functools import cache

import pytest

from tests.extract.conftest import fp32, grid, resnet_weights  # noqa: F401
from tests.runs import finetune
from uniter import Predictor, UniterConfig, UniterForPreTraining, UniterProcessor
from uniter.data.store import FeatureStore
from uniter.train.start import open_tokenizer


@pytest.fixture(scope="session")
def saved(problems, tmp_path_factory):
    """The folder of a model that was trained for one step."""

    @cache
    def saved(task, *overrides):
        run = tmp_path_factory.mktemp("run")
        settings = ["steps=1", "examples_per_step=2", "data.validation_split=null", *overrides]
        assert finetune(problems.config(task), run, *settings) == 0
        return run / "model"

    return saved


@pytest.fixture(scope="session")
def store(problems):
    return FeatureStore(problems.folder / "features")


@pytest.fixture(scope="session")
def untrained(problems):
    """A pretraining model with room for 30 wordpieces."""

    def untrained(feature_size=9, tokenizer=None, **options):
        tokenizer = tokenizer or open_tokenizer(problems.folder / "tokenizer")
        config = UniterConfig(
            vocab_size=len(tokenizer),
            feature_size=feature_size,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            max_position_embeddings=32,
        )
        return Predictor(
            UniterForPreTraining(config), UniterProcessor(config, tokenizer, **options)
        )

    return untrained
