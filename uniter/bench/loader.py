"""Loading pretraining steps from the page cache, beside iterating the same shards."""

from collections import deque
from itertools import count, cycle, islice
from typing import Any

import torch
import webdataset

from uniter.bench import setup
from uniter.bench.setup import Options
from uniter.bench.timing import Stepper, compare_speeds
from uniter.data.prefetch import prefetch
from uniter.data.store.format import finished_shards

STEPS = 30


def bench_loader(options: Options) -> dict[str, Any]:
    """We plan, mask and pack whole steps. webdataset only yields each image's bytes, in order."""
    sized = Options(
        "tiny", options.lengths, overrides=["examples_per_step=400", *options.overrides]
    )
    with setup.pretraining(sized) as run:
        size, cpu = run.config.examples_per_step, torch.device("cpu")
        [[folder]] = (data.features for data in run.config.data_sets())
        ours = {"uniter": (step.examples for step in prefetch(run.task.step, count(), cpu))}
        theirs = {"webdataset": _iterate(list(map(str, finished_shards(folder))), size)}
        return compare_speeds(
            ours, theirs, "examples", STEPS, options.repeats, cpu, options.profile
        )


def _iterate(shards: list[str], size: int) -> Stepper:
    samples = (
        s for each in cycle([webdataset.WebDataset(shards, shardshuffle=False)]) for s in each
    )
    while True:
        deque(islice(samples, size), maxlen=0)
        yield size
