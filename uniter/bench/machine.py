"""What a benchmark says of the machine: its name, its matrix rate and its memory in use."""

import ctypes
import platform
import re
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from uniter.model.config import UniterConfig
from uniter.ops.devices import clock

RATE_SECONDS, RATE_SAMPLES = 0.4, 9


def describe(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else f"cpu ({platform.machine()})"
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def matmul_limit(
    config: UniterConfig, tokens: int, device: torch.device, dtype: torch.dtype
) -> float:
    """Tokens per second, if a training step were only the encoder's matrix multiplications."""
    width, inner = config.hidden_size, config.intermediate_size
    layers = [
        [
            torch.randn(shape, device=device).to(dtype)
            for shape in [(tokens, m), (n, m), (tokens, n)]
        ]
        for m, n in [(width, 3 * width), (width, width), (width, inner), (inner, width)]
    ]

    def seconds(blocks: int) -> float:
        start = clock(device)
        for inputs, weight, gradient in layers * blocks:
            torch.mm(inputs, weight.T), torch.mm(gradient, weight), torch.mm(gradient.T, inputs)
        return (clock(device) - start) / blocks

    seconds(1)
    blocks = int(RATE_SECONDS / seconds(1)) + 1
    return tokens / median(seconds(blocks) for _ in range(RATE_SAMPLES)) / config.num_hidden_layers


def watch_memory(device: torch.device) -> Callable[[], int]:
    """Returns what gives the peak, in bytes over what is in use now.

    On a GPU it counts tensors, without the allocator's spare blocks. On a CPU it is the process's.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or what an earlier contender has freed would be used unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    return lambda: _resident_peak() - before


def _resident_peak() -> int:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
