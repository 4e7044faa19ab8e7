"""A training run on generated data, and one set of its examples as our steps and the baseline's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from uniter.batch import to_device
from uniter.bench.generated import LENGTHS, generate
from uniter.data.packing import GlobalBatch, Packer, Sharding, Step, fit_limit
from uniter.data.plan import Pairs, PairStream, deal
from uniter.files import write_json
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel
from uniter.tasks.pretraining import PretrainingPlan
from uniter.tasks.task import Runner
from uniter.train.config import FinetuneConfig, PretrainConfig, TrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.finetune import build_finetuning
from uniter.train.pretrain import build_pretraining

IMAGES = 2000
MIX = {"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1}
ENDLESS = {"steps": 1_000_000, "validate_every": 0, "save_every": 0}
BUCKET = 8192  # examples that the baseline sorts by length at a time, as the original does


class Options(NamedTuple):
    """The options of a benchmark that builds a run."""

    model: str  # a preset or a JSON file
    lengths: str  # one of `LENGTHS`
    repeats: int
    overrides: Sequence[str]  # of the run's config, as `key=value`
    profile: bool = False


class Run(NamedTuple):
    """A run that is ready to train, with its model still in float32 on the CPU."""

    options: Options
    config: TrainConfig
    world: World
    model: UniterPreTrainedModel
    plan: Any


@contextmanager
def generated_run(
    options: Options, task: dict[str, Any] | None = None, **sizes: Any
) -> Iterator[Run]:
    """Yield a run that finetunes with the settings `task`, or else pretrains.

    `sizes` are passed on to `generate`.
    """
    text, regions = LENGTHS[options.lengths]
    vocab_size = UniterConfig.from_preset(options.model).vocab_size
    with TemporaryDirectory(prefix="uniter-bench-") as scratch:
        sizes = {"images": IMAGES, "vocab_size": vocab_size} | sizes
        generate(Path(scratch), text=text, regions=regions, **sizes)
        data: dict[str, Any] = {name: f"{scratch}/{name}" for name in ("examples", "features")}
        data["validation_split"] = None
        start = {"preset": options.model, "from_scratch": True, "tokenizer": f"{scratch}/tokenizer"}
        fields: dict[str, Any] = {"output": f"{scratch}/run", "model": start, **ENDLESS}
        fields["examples_per_step"] = 400 if torch.cuda.is_available() else 40
        if task:
            fields |= {"data": data, "task": task}
        else:
            fields["data"] = {"generated": data | {"mix": MIX}}
        write_json(file := Path(scratch, "config.yaml"), fields)

        config: Any = load_config(
            FinetuneConfig if task else PretrainConfig, file, options.overrides
        )
        world = World(config.precision, config.deepspeed)
        model, _, plan = (build_finetuning if task else build_pretraining)(config, world)
        yield Run(options, config, world, model, plan)


class StepKind(NamedTuple):
    """What makes the steps of one objective or task, and how many of them a timed pass has."""

    stream: PairStream
    global_batch: Callable[[Pairs], GlobalBatch]
    packer: Packer
    steps: int


class PlannedStep(NamedTuple):
    """The examples of one step, before anything is read."""

    kind: StepKind
    pairs: Pairs

    @property
    def lengths(self) -> np.ndarray:
        return self.pairs.lengths(self.kind.stream.corpus)

    def load(self) -> Step:
        return self.kind.packer.load(self.kind.global_batch(self.pairs))

    def load_whole(self, device: torch.device) -> Step:
        """Return the step as one pack of just the right size, on the device."""
        unbounded = replace(self.kind.packer, limit=None, sharding=Sharding(0, 1, 2**31))
        return to_device(unbounded.load(self.kind.global_batch(self.pairs)), device)


@dataclass
class CyclicPlan:
    """A `TrainingPlan` that goes round these steps, and reads them anew each time."""

    steps: list[PlannedStep]

    def step(self, number: int) -> Step:
        return self.steps[number % len(self.steps)].load()

    def validate(self, runner: Runner) -> dict[str, float]:
        return {}

    def validation_score(self, scores: dict[str, float]) -> None:
        return None


def plan_pass(run: Run) -> tuple[list[PlannedStep], list[PlannedStep]]:
    """Return one pass's examples twice: in the baseline's length buckets, and in our even steps.

    The baseline's batches are from across a sorted bucket, and so are as full as in a long run.
    """
    size = run.config.examples_per_step
    bucketed: list[PlannedStep] = []
    even: list[PlannedStep] = []
    limits = []
    for kind in _step_kinds(run.plan):
        batches, corpus = max(BUCKET // size, kind.steps), kind.stream.corpus
        pool = kind.stream.take(0, batches * size)
        by_length = pool.lengths(corpus).argsort().reshape(batches, size)
        chosen = by_length[((np.arange(kind.steps) + 0.5) * batches / kind.steps).astype(int)]
        bucketed += [PlannedStep(kind, pool.take(batch)) for batch in chosen]
        pairs = pool.take(chosen.ravel())
        steps = deal(pairs.lengths(corpus), kind.steps, np.random.default_rng(0))
        even += [PlannedStep(kind, pairs.take(step)) for step in steps]

        # The run has sized its packs for the steps of its own stream, and these may need more.
        usages = [kind.global_batch(pairs.take(step)).usage for step in steps]
        needed = fit_limit(usages, 1, kind.packer.sharding.tokens_per_pack, headroom=0)
        limit: Any = kind.packer.limit
        limit[:3] = np.maximum(limit, needed)[:3]
        limits.append(limit)
    for limit in limits:
        limit[0] = max(other[0] for other in limits)  # so that all share their compiled blocks
    return bucketed, even


def _step_kinds(plan: Any) -> list[StepKind]:
    rounds = 8 if torch.cuda.is_available() else 2  # of `MIX`, in a pass
    if isinstance(plan, PretrainingPlan):
        sources: Any = plan.sources  # `MIX` gives one for each objective
        return [
            StepKind(s.stream, partial(s.global_batch, number=0), s.packer, rounds * MIX[s.name])
            for s in sources
        ]

    def global_batch(pairs: Pairs) -> GlobalBatch:
        return plan.train.global_batch(pairs.examples, plan.rng(0))

    return [StepKind(plan.stream, global_batch, plan.packer, rounds * sum(MIX.values()))]
