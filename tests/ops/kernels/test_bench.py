import json
from functools import partial

import pytest
import torch

from tests.ops.kernels.support import DEVICE, HALF, ON_GPU
from uniter.bench import kernels


@pytest.mark.parametrize("name", kernels.CASES)
def test_kernels_and_baselines_agree_with_the_reference(name, runnable, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(kernels, "_time_eager", lambda run: len(run()))
    work = kernels.Workload(DEVICE, HALF, examples=1, width=64, parameters=600, backend="aot_eager")
    result = kernels.compare(kernels.CASES[name](work), graphs=ON_GPU)
    limit = 1e-4 if name in ("ipot", "adamw") else 4 * torch.finfo(HALF).eps
    assert all(0 < error < limit for error in result["largest_error"].values())
    assert list(result["speedup"]) == (["eager", "graphed"] if ON_GPU else ["eager"])


def test_without_a_fitting_gpu_only_batched_ipot_is_timed(monkeypatch):
    monkeypatch.setattr(kernels, "device_fits", lambda device: False)
    monkeypatch.setattr(kernels, "Workload", partial(kernels.Workload, examples=3))
    report = json.loads(json.dumps(kernels.bench_kernels()))
    (case,) = report["cases"]
    assert (case["name"], report["triton_kernels"]) == ("batched_ipot", False)
    assert case["largest_error"]["uniter"] < 1e-4
    assert set(case["microseconds"]["eager"]) == {"uniter", "baseline"}
