"""Measuring the speed and memory of several implementations of one job, and the machine's limit."""

import ctypes
import platform
import re
import sys
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tqdm import tqdm

from uniter.model.config import UniterConfig
from uniter.ops.devices import clock

PROFILED_OPERATORS = 20
MATMUL_SECONDS, MATMUL_SAMPLES = 0.4, 9

# An endless generator that does one step for each `next`, and yields how many units that was.
Stepper = Generator[int, None, None]


def compare_speeds(
    ours: dict[str, Stepper],
    baselines: dict[str, Stepper],
    unit: str,
    steps: int,
    repeats: int,
    device: torch.device,
    profile: bool = False,
) -> dict[str, Any]:
    """Time `repeats` passes of `steps` steps of each implementation, in `unit` per second.

    Each first warms up, which also measures its memory. In the result, `speedups` compares `ours`
    with the fastest baseline, and `speedup` is the first of those. With `profile`, each of `ours`
    ends with a pass under the profiler.
    """
    steppers = ours | baselines
    # A CUDA graph is recorded in the pass after the one that has shown all shapes.
    warm_up = steps * (2 if device.type == "cuda" else 1)
    first_step, memory = {}, {}
    speeds: dict[str, list[float]] = {name: [] for name in steppers}
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(desc="Timing", total=len(steppers) * (repeats + 1)))
        for name, stepper in steppers.items():
            stack.enter_context(closing(stepper))
            peak, start = _watch_memory(device), clock(device)
            next(stepper)
            first_step[name] = clock(device) - start
            sum(islice(stepper, warm_up - 1))
            memory[name] = peak() / 1e9
            bar.update()
        # They take turns, so that a slow spell of the machine falls on all.
        for name, stepper in [*steppers.items()] * repeats:
            start = clock(device)
            speeds[name].append(sum(islice(stepper, steps)) / (clock(device) - start))
            bar.write(f"{name}: {speeds[name][-1]:,.1f} {unit}/s", sys.stderr)
            bar.update()
        profiles = {name: _profile(ours[name], steps, device) for name in ours if profile}

    medians = {name: median(values) for name, values in speeds.items()}
    fastest_baseline = max(medians[name] for name in baselines)
    speedups = {name: medians[name] / fastest_baseline for name in ours}
    return describe_machine(device) | {
        "unit": unit,
        "steps_per_pass": steps,
        f"{unit}_per_second": medians,
        "range": {name: [min(values), max(values)] for name, values in speeds.items()},
        "seconds_to_first_step": first_step,
        "peak_memory_gb": memory,
        "speedup": next(iter(speedups.values())),
        "speedups": speedups,
        "profiles": profiles,
    }


def describe_machine(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else f"cpu ({platform.machine()})"
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def matmul_limit(
    config: UniterConfig, tokens: int, device: torch.device, dtype: torch.dtype
) -> float:
    """Return the tokens per second of a step that was only the encoder's matrix multiplications."""
    width, inner = config.hidden_size, config.intermediate_size
    layers = [
        [torch.randn(size, device=device).to(dtype) for size in [(tokens, m), (n, m), (tokens, n)]]
        for m, n in [(width, 3 * width), (width, width), (width, inner), (inner, width)]
    ]

    def seconds_per_block(blocks: int) -> float:
        start = clock(device)
        for inputs, weight, gradient in layers * blocks:
            torch.mm(inputs, weight.T), torch.mm(gradient, weight), torch.mm(gradient.T, inputs)
        return (clock(device) - start) / blocks

    seconds_per_block(1)  # warms up
    blocks = int(MATMUL_SECONDS / seconds_per_block(1)) + 1
    seconds = median(seconds_per_block(blocks) for _ in range(MATMUL_SAMPLES))
    return tokens / seconds / config.num_hidden_layers


def _watch_memory(device: torch.device) -> Callable[[], int]:
    """Return a function that gives the peak from now on, in bytes over what is in use now.

    On a GPU it counts tensors, without the allocator's spare blocks. On a CPU it is the process's.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    return lambda: _resident_peak() - before


def _resident_peak() -> int:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _profile(stepper: Stepper, steps: int, device: torch.device) -> dict[str, float]:
    """Return the costliest operators' fractions of the time. On a GPU, count its kernels only."""
    with torch.profiler.profile() as profiler:
        sum(islice(stepper, steps))
        clock(device)
    measure = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    times = Counter[str]()
    for event in profiler.key_averages():
        if event.device_type.name == device.type.upper():
            times[event.key] += getattr(event, measure)
    return {name: time / times.total() for name, time in times.most_common(PROFILED_OPERATORS)}
