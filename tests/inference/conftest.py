from functools import cache

import pytest

from tests.runs import finetune


@pytest.fixture(scope="session")
def trained(problems, tmp_path_factory):
    """The folder of a briefly trained model."""

    @cache
    def trained(task, *overrides):
        run = tmp_path_factory.mktemp("run")
        settings = ["steps=12", "examples_per_step=8", "data.validation_split=null", *overrides]
        assert finetune(problems.config(task), run, *settings) == 0
        return run / "model"

    return trained
