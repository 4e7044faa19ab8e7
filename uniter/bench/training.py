"""Training speed: our loop beside transformers' layers, on the same examples, in one run."""

import copy
from itertools import cycle
from typing import Any

import torch

from uniter.bench import setup
from uniter.bench.baseline import BASELINES, with_padded_encoder
from uniter.bench.machine import matmul_limit
from uniter.bench.setup import Options, Setup
from uniter.bench.timing import Stepper, compare_speeds
from uniter.bench.work import Repeated, Work, same_examples
from uniter.errors import UniterError
from uniter.ops.devices import DTYPES, Precision
from uniter.tasks.steps import Step
from uniter.train.config import TrainConfig
from uniter.train.engine import World, build_engine
from uniter.train.fast_paths import FastPaths
from uniter.train.loop import take_steps
from uniter.train.output import Output


def bench_pretrain(options: Options) -> dict[str, Any]:
    with setup.pretraining(options) as run:
        return _beside_baselines(run, options)


def bench_vqa(options: Options) -> dict[str, Any]:
    with setup.finetuning(options, "vqa") as run:
        return _beside_baselines(run, options)


def bench_zero(options: Options) -> dict[str, Any]:
    """Pretraining under DeepSpeed, beside our plain engine."""
    with setup.pretraining(options) as run:
        world = run.world
        if world.zero_stage is None or world.size > 1:
            raise UniterError("Start this as `deepspeed --num_gpus 1 --module uniter bench zero`.")
        _, dealt = same_examples(run.kinds, run.config.examples_per_step)
        name = f"zero{world.zero_stage}"
        ours = {name: _ours(run, world, dealt, name)}
        plain = {"plain": _ours(run, world.without_deepspeed(), dealt, "plain")}
        result = compare_speeds(
            ours, plain, "tokens", len(dealt), options.repeats, world.device, options.profile
        )
        return result | facts(run, options) | _paths_taken(run, name)


def facts(run: Setup, options: Options) -> dict[str, Any]:
    return {
        "model": options.model,
        "lengths": options.lengths,
        "precision": run.world.precision,
        "examples_per_step": run.config.examples_per_step,
    }


def _paths_taken(run: Setup, name: str) -> dict[str, Any]:
    record = Output(_config_of(run, name)).read_record()
    return {field: record[field] for field in FastPaths._fields}


def _config_of(run: Setup, name: str) -> TrainConfig:
    return run.config.model_copy(update={"output": run.config.output / name})


def _beside_baselines(run: Setup, options: Options) -> dict[str, Any]:
    world = run.world
    if world.size > 1:
        raise UniterError("This benchmark is of one device. Start it without a launcher.")
    bucketed, dealt = same_examples(run.kinds, run.config.examples_per_step)
    ready = [work.ready(world.device) for work in bucketed]
    tokens = sum(step.tokens for step in ready)

    offered: set[Precision] = {world.precision, "fp32"}
    limits = {
        name: matmul_limit(run.model.config, tokens // len(ready), world.device, DTYPES[name])
        for name in offered
    }
    theirs = world.without_deepspeed(max(limits, key=limits.__getitem__))
    ours = {"uniter": _ours(run, world, dealt, "uniter")}
    baselines = {name: _baseline(run, theirs, ready, on) for name, on in BASELINES.items()}
    result = compare_speeds(
        ours, baselines, "tokens", len(ready), options.repeats, world.device, options.profile
    )
    limit, padded = limits[world.precision], sum(len(w.lengths) * w.lengths.max() for w in bucketed)
    return (
        result
        | facts(run, options)
        | _paths_taken(run, "uniter")
        | {
            "baseline_precision": theirs.precision,
            "baseline_batch_fill": float(tokens / padded),
            "matmul_limit": limit,
            "share_of_matmul_limit": {k: v / limit for k, v in result["tokens_per_second"].items()},
        }
    )


def _ours(run: Setup, world: World, work: list[Work], name: str) -> Stepper:
    """The real loop, with its log, reading real shards while the clock runs."""
    config = _config_of(run, name)
    for step in take_steps(config, world, copy.deepcopy(run.model), None, Repeated(work)):
        yield step.tokens


def _baseline(run: Setup, world: World, ready: list[Step], compiled: bool) -> Stepper:
    model = with_padded_encoder(run.model)
    engine = build_engine(world, model, run.config.optimizer)
    if compiled:
        model.uniter.encoder.compile_blocks()
    for step in cycle(ready):
        norm = engine.step(step, run.config.optimizer.learning_rate).gradient_norm
        # An overflow skips the update, which would save time. In fp16 some are to be expected.
        if step is ready[-1] and world.dtype != torch.float16 and not norm.isfinite():
            raise RuntimeError("A baseline's gradient is not finite.")
        yield step.tokens
