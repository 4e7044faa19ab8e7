"""Scoring every caption with every image: our encoder beside transformers' layers."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from uniter.bench import setup
from uniter.bench.baseline import BASELINES, with_padded_encoder
from uniter.bench.setup import Options, Setup
from uniter.bench.timing import Stepper, compare_speeds
from uniter.bench.training import facts
from uniter.tasks.retrieval.all_pairs import AllPairs
from uniter.tasks.steps import Runner
from uniter.train.evaluate import scoring_capacity
from uniter.train.fast_paths import fits_kernels, score_with_kernels
from uniter.train.splits import scoring_sharding

# Images, and captions of each. Captions must fill ten packs, or the baselines would pad far more
# than on a real split.
GPU_SIZES, CPU_SIZES = (16, 320), (2, 400)


def bench_scoring(options: Options) -> dict[str, Any]:
    """The baselines get our sorting by length, and our embeddings made once for all pairs."""
    images, each = GPU_SIZES if torch.cuda.is_available() else CPU_SIZES
    with setup.finetuning(options, "retrieval", images=images, captions_per_image=each) as run:
        ours = {"uniter": _ours(run, run.model)}
        fused, capacity = (
            copy.deepcopy(run.model),
            scoring_capacity(run.task.corpus, scoring_sharding(run.world)),
        )
        if fits_kernels(run.world, fused.config) and score_with_kernels(run.world, fused, capacity):
            ours["uniter+kernels"] = _ours(run, fused)
        baselines = {name: _baseline(run, compiled) for name, compiled in BASELINES.items()}
        result = compare_speeds(
            ours, baselines, "pairs", 1, options.repeats, run.world.device, options.profile
        )
        return result | facts(run, options)


def _ours(run: Setup, model: nn.Module) -> Stepper:
    world = run.world
    yield from _score(run, world.runner(copy.deepcopy(model).to(world.device, world.dtype)))


def _baseline(run: Setup, compiled: bool) -> Stepper:
    model = with_padded_encoder(run.model).to(run.world.device, run.world.dtype).eval()
    if compiled:
        model.uniter.encoder.compile_blocks()

    @torch.no_grad()
    def call(method: str, *arguments: Any) -> Any:
        return getattr(model, method)(*arguments)

    yield from _score(run, replace(run.world.runner(model), call=call))


def _score(run: Setup, runner: Runner) -> Stepper:
    while True:
        yield AllPairs(run.task.corpus, runner, scoring_sharding(run.world)).scores(None).size
