import pytest
import torch

from uniter.errors import UniterError
from uniter.extract import Runtime
from uniter.ops.devices import check_supported
from uniter.train.engine import World


@pytest.fixture
def v100(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))


@pytest.mark.parametrize("start", [World, Runtime])
def test_a_gpu_that_torch_has_no_code_for_is_refused(v100, start):
    with pytest.raises(UniterError, match=r"no code for the Tesla V100.*7\.5 or above"):
        start()


def test_the_oldest_that_it_has_code_for_is_taken(v100, monkeypatch):
    with pytest.raises(UniterError):
        check_supported(torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    check_supported(torch.device("cuda"))
