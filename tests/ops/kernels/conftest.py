from contextlib import nullcontext

import pytest
import torch

from tests.pretend_gpu import interpreting


@pytest.fixture(scope="module")
def runnable():
    with nullcontext() if torch.cuda.is_available() else interpreting():
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
