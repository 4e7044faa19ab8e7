import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("detectron2") and not importlib.util.find_spec("detectron2"):
        pytest.skip("needs detectron2: run `make test-detectron2`")


@pytest.fixture(scope="session")
def real_data():
    """Data sets that we may not redistribute."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("UNITER_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs real data: set UNITER_TEST_DATA")
    return folder
