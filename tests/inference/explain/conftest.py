import pytest
from transformers import AutoTokenizer

from tests.extract.conftest import fp32, grid, resnet_weights  # noqa: F401
from uniter import Predictor, UniterConfig, UniterForPreTraining, UniterProcessor
from uniter.data.store import FeatureStore


@pytest.fixture(scope="session")
def saved(trained):
    """The folder of a model that was trained for one step."""
    return lambda task, *overrides: trained(task, "steps=1", "examples_per_step=2", *overrides)


@pytest.fixture(scope="session")
def store(problems):
    return FeatureStore(problems.folder / "features")


@pytest.fixture(scope="session")
def untrained(problems):
    """A pretraining model with room for 30 wordpieces."""

    def untrained(feature_size=9, tokenizer=None, **options):
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(problems.folder / "tokenizer")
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
