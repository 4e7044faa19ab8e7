"""Choosing a run's fast paths: those that fit, pass the self-check on every rank and save time."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from uniter.batch import map_tensors
from uniter.data.packing import Step
from uniter.loading.self_check import KERNELS_NEED, NOT_TAKEN, fits_kernels
from uniter.model.encoder import encoder_of
from uniter.model.loading import UniterPreTrainedModel
from uniter.ops.attention import attention_path
from uniter.tasks.task import TrainingPlan
from uniter.train.config import TrainConfig
from uniter.train.engine import Engine, World
from uniter.train.engine.capture import signature_of
from uniter.train.self_check import Job, Trial, Verdicts, self_check

logger = logging.getLogger(__name__)

PATHS = ("kernels", "graphs")
REQUIREMENTS = {
    "kernels": f"{KERNELS_NEED}, and in training no ZeRO-3 or LoRA",
    "graphs": (
        "they need flash or Triton attention, and neither ZeRO-3 nor activation_checkpointing"
    ),
}
STEPS_SEARCHED, STEPS_PER_OBJECTIVE = 24, 3


class FastPaths(NamedTuple):
    """The fast paths that a run takes, as `run.json` records them."""

    attention: str | None = None  # "triton", "flash" or "grouped", or None without an encoder
    kernels: bool = False  # whether Triton kernels run attention, norms, GELU, IPOT and AdamW
    compiled: bool = False
    graphs: bool = False
    not_taken: Mapping[str, str] = {}  # why, for each of `PATHS` that is allowed but off
    self_check: Verdicts = {}

    def apply(self, config: TrainConfig, engine: Engine) -> None:
        if self.attention is not None:
            encoder_of(engine.model).gradient_checkpointing = config.activation_checkpointing
            Trial(self.kernels, self.compiled, self.graphs).apply(engine)

    def __str__(self) -> str:
        if self.attention is None:
            return "no encoder"
        blocks = "fused" if self.kernels else "compiled" if self.compiled else "eager"
        graphs = ", in CUDA graphs" if self.graphs else ""
        return f"{self.attention} attention and {blocks} blocks{graphs}"


def choose_fast_paths(
    config: TrainConfig,
    world: World,
    model: UniterPreTrainedModel,
    task: TrainingPlan,
    record: Mapping[str, Any],
) -> FastPaths:
    """Choose the paths for a model that is still on the CPU. All ranks must call this together.

    Args:
        record: the `run.json` of a run that resumes, or else empty.
    """
    if not model.config.has_encoder:
        return FastPaths()
    attention = attention_path(world.device, world.dtype, model.config.head_size)
    on_gpu = world.device.type == "cuda"
    # ZeRO-3 gathers weights in hooks on each module, which none of these paths would call.
    has_whole_weights = world.zero_stage != 3
    fits = {"kernels": has_whole_weights and fits_kernels(model.config, world.device, world.dtype)}
    fits["kernels"] &= not config.model.lora  # they read a layer's weight, and not its adapter
    # Grouped attention is shaped by each pack's lengths, and checkpointing reads the generator.
    is_static = fits["kernels"] or attention == "flash"
    fits["graphs"] = has_whole_weights and is_static and not config.activation_checkpointing
    ranks = world.gather(fits)  # which must agree even if their GPUs differ
    allowed = [path for path in PATHS if getattr(config, path)]
    reasons = {p: REQUIREMENTS[p] for p in allowed if not all(rank[p] for rank in ranks)}
    candidates = [path for path in allowed if path not in reasons]

    compiled = on_gpu and has_whole_weights if config.compile is None else config.compile
    trial, verdicts = Trial(compiled=compiled), {}
    if candidates:
        steps = _sample_steps(task, config.steps, world, model)
        if "graphs" in candidates and not all(world.gather(_have_fixed_shapes(steps))):
            candidates.remove("graphs")
            reasons["graphs"] = "this task's packs have no fixed shapes"
        capacity = max(pack.batch.layout.capacity for step in steps for pack in step.packs)
        settings = config.optimizer, config.compile, config.activation_checkpointing
        job = Job(world.detached(), model, candidates, capacity, steps, *settings)
        verdicts = _worst_verdicts(world.gather(self_check(job)))
        trial = _best_trial(config, job, verdicts, record) or trial
        reasons |= {p: _why_not(p, verdicts) for p in candidates if not getattr(trial, p)}

    for path, reason in reasons.items():
        if getattr(config, path) is True or on_gpu or path in candidates:
            logger.warning(NOT_TAKEN, path, reason)
    return FastPaths("triton" if trial.kernels else attention, *trial, reasons, verdicts)


def _sample_steps(
    task: TrainingPlan, total: int, world: World, model: UniterPreTrainedModel
) -> list[Step]:
    """Load the first few steps of each objective, all from that objective's first data set."""
    kinds: dict[tuple[str, ...], list[Step]] = {}
    for step in map(task.step, range(min(total, STEPS_SEARCHED))):
        kind = kinds.setdefault(tuple(step.weights), [])
        if len(kind) < STEPS_PER_OBJECTIVE and all(step.source == other.source for other in kind):
            kind.append(step)
    steps = [step for kind in kinds.values() for step in kind]
    if any(step.then for step in steps):
        runner = world.runner(copy.deepcopy(model).to(world.device, world.dtype))
        steps = [step.then(runner) if step.then else step for step in steps]
    return map_tensors(lambda tensor: tensor.cpu(), [_shortened(step) for step in steps])


def _shortened(step: Step) -> Step:
    """Keep two packs of each signature, as a step's first is recorded apart from the later ones."""
    groups = [list(packs) for _, packs in groupby(step.packs, signature_of)]
    return replace(step, packs=[pack for packs in groups for pack in packs[:2]], names=list)


def _have_fixed_shapes(steps: list[Step]) -> bool:
    """Return whether some steps share their shapes, or there are too few steps to tell."""
    signatures = {signature_of(step.packs) for step in steps}
    objectives = {tuple(step.weights) for step in steps}
    return len(signatures) < len(steps) or len(steps) == len(objectives)


def _worst_verdicts(ranks: list[Verdicts]) -> Verdicts:
    """Return, for each trial that any rank ran, a rank's failure or else the longest time."""
    verdicts = {}
    for name in {name: None for rank in ranks for name in rank}:
        by_rank = [rank.get(name, {"failure": "not every rank could try it"}) for rank in ranks]
        verdicts[name] = max(by_rank, key=lambda verdict: verdict.get("seconds", float("inf")))
    return verdicts


def _best_trial(
    config: TrainConfig, job: Job, verdicts: Verdicts, record: Mapping[str, Any]
) -> Trial | None:
    """Pick a trial that passed: by what the config insists on, then the record, then speed."""
    resumes = record.get("device") == job.world.device.type

    def preference(trial: Trial) -> tuple[int, bool, float]:
        insisted = sum(getattr(trial, p) for p in PATHS if getattr(config, p) is True)
        is_as_before = resumes and all(getattr(trial, p) == record.get(p) for p in PATHS)
        return insisted, is_as_before, -verdicts[trial.name]["seconds"]

    passed = [t for t in job.trials(verdicts) if "seconds" in verdicts.get(t.name, {})]
    return max(passed, key=preference, default=None)


def _why_not(path: str, verdicts: Verdicts) -> str:
    tried = [verdict for name, verdict in verdicts.items() if path in name]
    if tried and all("failure" in verdict for verdict in tried):
        return f"in the self-check, {tried[0]['failure']}"
    return "they were no faster in the self-check, or the run began without them"
