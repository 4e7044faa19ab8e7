"""Timing of several implementations in turns, so that a slow spell of the machine falls on all."""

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

PROFILED_OPERATORS = 20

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
            peak, start = watch_memory(device), clock(device)
            next(stepper)
            first_step[name] = clock(device) - start
            sum(islice(stepper, warm_up - 1))
            memory[name] = peak() / 1e9
            bar.update()
        for name, stepper in [*steppers.items()] * repeats:
            start = clock(device)
            speeds[name].append(sum(islice(stepper, steps)) / (clock(device) - start))
            bar.write(f"{name}: {speeds[name][-1]:,.1f} {unit}/s", sys.stderr)
            bar.update()
        profiles = {name: _profile(ours[name], steps, device) for name in ours if profile}

    medians = {name: median(values) for name, values in speeds.items()}
    fastest_baseline = max(medians[name] for name in baselines)
    speedups = {name: medians[name] / fastest_baseline for name in ours}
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
