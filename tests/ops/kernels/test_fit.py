from types import SimpleNamespace

import pytest
import torch

from uniter.ops import kernels


@pytest.mark.parametrize(
    ("device", "capability", "dtype", "head_size", "expected"),
    [
        ("cuda", (9, 0), torch.bfloat16, 64, True),
        ("cuda:1", (9, 0), torch.float16, 64, True),
        ("cuda", (9, 0), torch.float32, 64, False),
        ("cuda", (9, 0), torch.bfloat16, 32, False),
        ("cuda", (7, 5), torch.float16, 64, False),
        ("cuda", (8, 0), torch.bfloat16, 64, True),
        ("cuda", (12, 0), torch.bfloat16, 64, True),
        ("cpu", (9, 0), torch.bfloat16, 64, False),
    ],
)
def test_only_ampere_and_later_halves_and_heads_of_64_fit(
    monkeypatch, device, capability, dtype, head_size, expected
):
    properties = SimpleNamespace(major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(kernels, "_HAS_TRITON", True)
    assert kernels.kernels_fit(torch.device(device), dtype, head_size) is expected
    monkeypatch.setattr(kernels, "_HAS_TRITON", False)
    assert not kernels.kernels_fit(torch.device(device), dtype, head_size)
