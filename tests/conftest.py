"""Heavy imports wait for their use, or xdist would load them before it starts any worker."""

import json
import logging
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import settings

from uniter.errors import UniterError

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    import torch

    from uniter.extract.detectors.child_process import find_python

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("detectron2"):
        try:
            find_python()
        except UniterError:
            if "detectron2" in item.config.option.markexpr:  # asked for by name
                raise
            pytest.skip("needs detectron2: run `make test-detectron2`")


@pytest.fixture(scope="session")
def real_data():
    """Return the folder of the data sets that we may not redistribute."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("UNITER_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs real data: set UNITER_TEST_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("assets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNITER_CACHE", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would show the difference. Other processes that tests start still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def quiet_tracing():
    """With pytest's handlers on this logger, torch would describe each tensor that it traces."""
    import torch

    torch._logging._internal.trace_log = logging.Logger("torch.__trace")


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """Generate `examples`, `features` and `tokenizer`, in sizes that two ranks cannot halve."""
    from uniter.bench.generated import Lengths, generate

    folder = tmp_path_factory.mktemp("small_data")
    regions = Lengths(minimum=2, mean=7, deviation=4, maximum=20)
    generate(folder, 40, 101, feature_size=25, num_classes=7, regions=regions, validation_images=7)
    return folder


@pytest.fixture(scope="session")
def small_config(small_data):
    """Write a config that trains every objective in twelve steps, with clipping that bites."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    (small_data / "model.json").write_text(json.dumps(sizes | {"intermediate_size": 48}))
    config = {
        "steps": 12,
        "examples_per_step": 11,
        "seed": 1,
        "precision": "fp32",
        "log_every": 1,
        "compile": False,
        "model": {
            "preset": str(small_data / "model.json"),
            "from_scratch": True,
            "tokenizer": str(small_data / "tokenizer"),
            "dropout": 0,
        },
        "optimizer": {"learning_rate": 1e-3, "max_grad_norm": 1.0, "eps": 1e-4},
        "data": {
            "small": {
                "examples": str(small_data / "examples"),
                "features": str(small_data / "features"),
                "mix": {"itm": 1, "mlm": 1, "mrfr": 1, "mrc": 1, "mrc_kl": 1},
            }
        },
    }
    path = small_data / "pretrain.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture(scope="session")
def problems(tmp_path_factory):
    from tests.tasks.problems import Problems

    return Problems(tmp_path_factory.mktemp("problems"))
