"""Pretraining speed: ours beside transformers' layers, on the same examples, in one run."""

import copy
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from uniter.batch import to_device
from uniter.bench.baseline import PaddedEncoder
from uniter.bench.generated import generate
from uniter.data.plan import Pairs, deal
from uniter.data.prefetch import prefetch
from uniter.model.config import UniterConfig
from uniter.ops.attention import attention_path
from uniter.ops.precision import Precision
from uniter.tasks.pretraining.source import Source
from uniter.tasks.task import Share, Step
from uniter.train.config import PretrainConfig
from uniter.train.engine import Engine, World, build_engine
from uniter.train.loop import should_compile
from uniter.train.pretrain import build_pretraining

MIX = {"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1}
IMAGES = 2000
BUCKET = 8192  # examples that the baseline sorts by length at a time, as the original does

# An objective's source, and the examples of one step.
Work = tuple[Source, Pairs]


@dataclass
class Contender:
    """`steps` yields the steps of one pass over the examples."""

    engine: Engine
    steps: Callable[[], Iterator[Step]]
    speeds: list[float] = field(default_factory=list)

    def run(self) -> float:
        """Real tokens per second, over whole optimiser steps."""
        start, tokens = time.perf_counter(), 0
        for step in self.steps():
            report = self.engine.step(step, learning_rate=5e-5)
            tokens += step.tokens
        if not report.gradient_norm.isfinite():  # which also waits for the GPU
            raise RuntimeError("A benchmark step gave a gradient that is not finite.")
        return tokens / (time.perf_counter() - start)


def bench_pretrain(
    preset: str = "base",
    examples_per_step: int | None = None,
    precision: Precision | None = None,
    repeats: int = 3,
) -> dict[str, Any]:
    world = World(precision)
    on_gpu = world.device.type == "cuda"
    size = examples_per_step or (400 if on_gpu else 40)
    with tempfile.TemporaryDirectory(prefix="uniter-bench-") as scratch:
        config = _config(Path(scratch), preset, size)
        model, _, task = build_pretraining(config, world)
        bucketed, dealt = same_examples(task.sources, size, cycles=8 if on_gpu else 2)
        ready = [ready_step(source, pairs, world.device) for source, pairs in bucketed]

        contenders = {}
        for name in ("transformers", "transformers-compiled"):
            baseline = copy.deepcopy(model)
            baseline.uniter.encoder = PaddedEncoder(model.config)  # type: ignore[assignment]
            engine = build_engine(world, baseline, config.optimizer)
            if name.endswith("compiled"):
                baseline.uniter.encoder.compile_blocks()
            contenders[name] = Contender(engine, partial(iter, ready))
        engine = build_engine(world, model, config.optimizer)
        if compiled := should_compile(config, world):
            model.uniter.encoder.compile_blocks()
        ours = Contender(engine, partial(prefetch, _load, dealt, world.device))
        contenders = {"uniter": ours} | contenders

        # They take turns, so that a slow spell of the machine falls on all. Pass 0 warms up.
        turns = [each for _ in range(repeats + 1) for each in contenders.values()]
        for contender in tqdm(turns, "Timing", unit="pass"):
            contender.speeds.append(contender.run())

    speeds = {name: each.speeds[1:] for name, each in contenders.items()}
    medians = {name: median(values) for name, values in speeds.items()}
    padded = sum(_padded_tokens(source, pairs) for source, pairs in bucketed)
    return {
        "device": torch.cuda.get_device_name() if on_gpu else f"cpu ({platform.machine()})",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "model": preset,
        "precision": world.precision,
        "attention": attention_path(world.device, world.dtype, model.config.head_size),
        "compiled": compiled,
        "examples_per_step": size,
        "steps_per_pass": len(ready),
        "baseline_batch_fill": sum(step.tokens for step in ready) / padded,
        "tokens_per_second": medians,
        "range": {name: [min(values), max(values)] for name, values in speeds.items()},
        "speedup": medians["uniter"] / max(v for name, v in medians.items() if name != "uniter"),
    }


def _config(folder: Path, preset: str, size: int) -> PretrainConfig:
    generate(folder, IMAGES, UniterConfig.from_preset(preset).vocab_size)
    data = {"examples": folder / "examples", "features": folder / "features"}
    return PretrainConfig.model_validate(
        {
            "output": folder,
            "steps": 1,
            "examples_per_step": size,
            "model": {
                "preset": preset,
                "from_scratch": True,
                "tokenizer": str(folder / "tokenizer"),
            },
            "data": {"generated": data | {"mix": MIX, "validation_split": None}},
        }
    )


def same_examples(sources: list[Source], size: int, cycles: int) -> tuple[list[Work], list[Work]]:
    """One set of examples, as the baseline's length buckets and as our evenly filled steps.

    The baseline gets batches from across a sorted bucket, so they are as full as in a long run.
    """
    bucketed: list[Work] = []
    dealt: list[Work] = []
    for source in sources:
        steps = MIX[source.objective] * cycles
        batches = max(BUCKET // size, steps)
        pool = source.stream.take(0, batches * size)
        by_length = pool.lengths(source.corpus).argsort().reshape(batches, size)
        chosen = by_length[((np.arange(steps) + 0.5) * batches / steps).astype(int)]
        bucketed += [(source, pool.take(batch)) for batch in chosen]
        same = pool.take(chosen.ravel())
        hands = deal(same.lengths(source.corpus), steps, np.random.default_rng(0))
        dealt += [(source, same.take(hand)) for hand in hands]
    return bucketed, dealt


def _load(work: Work) -> Step:
    source, pairs = work
    return source.packer.load(source.draft(pairs, 0))


def ready_step(source: Source, pairs: Pairs, device: torch.device) -> Step:
    """The step as one batch of just the right size, already on the device."""
    unbounded = replace(source.packer, limit=None, share=Share(0, 1, 2**31))
    return to_device(unbounded.load(source.draft(pairs, 0)), device)


def _padded_tokens(source: Source, pairs: Pairs) -> int:
    return len(pairs.examples) * int(pairs.lengths(source.corpus).max())
