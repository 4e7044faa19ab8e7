"""Timing contenders side by side. They take turns, so a slow spell of the machine falls on all."""

import sys
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import islice
from statistics import median
from typing import Any

import torch
from tqdm import tqdm

from uniter.bench.machine import describe, watch_memory
from uniter.ops.devices import clock

PROFILED = 20

# Sets itself up, and then works without end, yielding how many units each step has done.
Contender = Generator[int, None, None]


def contest(
    ours: dict[str, Contender],
    theirs: dict[str, Contender],
    unit: str,
    steps: int,
    repeats: int,
    device: torch.device,
    profile: bool = False,
) -> dict[str, Any]:
    """A pass is `steps` steps. Each contender first warms up, which also gives its memory.

    `speedups` are over the fastest of `theirs`, and `speedup` is the first of them. With
    `profile`, each of `ours` ends with a pass under the profiler.
    """
    contenders = ours | theirs
    # A CUDA graph is recorded in the pass after the one that has shown all shapes.
    warm_up = steps * (2 if device.type == "cuda" else 1)
    first_step, memory = {}, {}
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(desc="Timing", total=len(contenders) * (repeats + 1)))
        for name, contender in contenders.items():
            stack.enter_context(closing(contender))
            peak, start = watch_memory(device), clock(device)
            next(contender)
            first_step[name] = clock(device) - start
            sum(islice(contender, warm_up - 1))
            memory[name] = peak() / 1e9
            bar.update()
        for name, contender in [*contenders.items()] * repeats:
            start = clock(device)
            speeds[name].append(sum(islice(contender, steps)) / (clock(device) - start))
            bar.write(f"{name}: {speeds[name][-1]:,.1f} {unit}/s", sys.stderr)
            bar.update()
        profiles = {name: _profile(ours[name], steps, device) for name in ours if profile}

    medians = {name: median(values) for name, values in speeds.items()}
    speedups = {name: medians[name] / max(map(medians.__getitem__, theirs)) for name in ours}
    return describe(device) | {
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


def _profile(contender: Contender, steps: int, device: torch.device) -> dict[str, float]:
    """The costliest operators' shares of the time; on a GPU, the kernels' shares of its time."""
    with torch.profiler.profile() as profiler:
        sum(islice(contender, steps))
        clock(device)
    times = Counter[str]()
    for event in profiler.key_averages():
        if event.device_type.name == device.type.upper():
            on_gpu = device.type == "cuda"
            times[event.key] += (
                event.self_device_time_total if on_gpu else event.self_cpu_time_total
            )
    return {name: time / times.total() for name, time in times.most_common(PROFILED)}
