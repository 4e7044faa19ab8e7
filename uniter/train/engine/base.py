"""The logic that all engines share: parameter groups, gradient accumulation and loss scaling."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uniter.data.packing import Pack, Step
from uniter.model.loading import UniterPreTrainedModel
from uniter.tasks.task import Runner
from uniter.train.config import OptimizerSettings
from uniter.train.engine.capture import CudaGraphs, GraphedFunction
from uniter.train.engine.flat import MOMENTS, FlatAdamW, Tensors
from uniter.train.engine.world import World

# These are DeepSpeed's defaults too.
INITIAL_LOSS_SCALE, GROWTH_INTERVAL = 2.0**16, 1000


class StepReport(NamedTuple):
    """The results of one optimiser step, as scalars that are still on the device."""

    losses: Tensors  # this rank's part of each mean
    gradient_norm: Tensor  # over all ranks, before clipping
    loss_scale: Tensor  # the one that the step used


@dataclass
class TrainingState:
    """Whole float32 tensors by parameter name, the same under any engine and number of ranks."""

    weights: Tensors
    moments: Tensors  # Adam's, as "exp_avg/NAME" and "exp_avg_sq/NAME"
    updates: int  # Adam's step count, which leaves out steps that overflowed
    loss_scale: float
    good_steps: int | None  # since the loss scale last changed, or None unless in fp16


@dataclass(frozen=True)
class MicroStep:
    """Everything but the weights that one pack's forward and backward passes depend on."""

    pack: Pack
    weights: dict[str, float]  # of each loss
    # These two are tensors, so that a CUDA graph sees them change.
    targets: Tensors  # their number in the whole step, for each loss
    loss_scale: Tensor
    first: bool
    stage: int
    last: bool = field(compare=False)  # only ZeRO-3 reads it, and is never recorded


class GroupOptions(NamedTuple):
    """The settings that the parameters of one optimiser group have in common."""

    weight_decay: float
    rate_multiplier: float
    stage: int


class LossScale:
    """The factor by which fp16 multiplies losses so that small gradients survive, or else 1.

    It halves on an overflow, down to 1, and doubles after `GROWTH_INTERVAL` good steps.
    """

    def __init__(self, enabled: bool, device: torch.device | str) -> None:
        self.enabled = enabled
        self.value = torch.tensor(INITIAL_LOSS_SCALE if enabled else 1.0, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflow: Tensor) -> None:
        if self.enabled:
            torch._amp_update_scale_(self.value, self.good_steps, overflow, 2, 0.5, GROWTH_INTERVAL)
            self.value.clamp_(min=1)


class Engine(ABC):
    """An engine trains a model's float32 master weights through a copy in the world's precision.

    A head that a step does not use gets a zero gradient, because that is what DeepSpeed does.
    """

    optimizer: FlatAdamW
    loss_scale: LossScale
    _graphed: Callable[[MicroStep], Tensors] | None = None

    def __init__(
        self, world: World, model: UniterPreTrainedModel, settings: OptimizerSettings
    ) -> None:
        self.world, self.model, self.settings = world, model, settings
        weights = {name: p.data for name, p in model.named_parameters()}
        self._frozen: Tensors = {}
        self._groups: dict[GroupOptions, dict[str, nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                self._frozen[name] = weights[name]
                continue
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0  # not biases or LayerNorm
            multiplier = 1.0 if name.startswith("uniter.") else settings.head_multiplier
            owner = model.get_submodule(name.rpartition(".")[0])
            multiplier *= getattr(owner, "rate_multiplier", 1)  # as a `TensorFusion` has
            options = GroupOptions(decay, multiplier, model.stage_of(name))
            self._groups.setdefault(options, {})[name] = parameter
        model.to(world.device, world.dtype)
        self._set_up(weights)

    def step(self, step: Step, learning_rate: float, stage: int = 0) -> StepReport:
        """Take one optimiser step on the weights of one stage, unless it is not finite."""
        if not self.model.training:
            self.model.train()
        self.model.enter_stage(stage)
        for group, options in zip(self.optimizer.param_groups, self._groups, strict=True):
            group["lr"] = learning_rate * options.rate_multiplier if options.stage == stage else 0.0
        means: Tensors = {}
        scale = self._begin_step()
        targets = {name: torch.full_like(scale, count) for name, count in step.targets.items()}
        for number, pack in enumerate(step.packs):
            first, last = number == 0, number == len(step.packs) - 1
            micro = MicroStep(pack, step.weights, targets, scale, first, stage, last)
            for name, value in (self._graphed or self._micro_step)(micro).items():
                means[name] = means[name] + value if name in means else value
        return StepReport(means, self._finish_step(), scale)

    def use_graphs(self) -> None:
        """Replay micro-steps as CUDA graphs. Nothing in them may depend on the host."""
        self._graphed = GraphedFunction(self._micro_step, CudaGraphs(self.world.device))

    @property
    def runner(self) -> Runner:
        return self.world.runner(self.model, self._call)

    def weights(self) -> Tensors:
        """Return the master weights, on the CPU. All ranks must call this together."""
        return self._frozen | self._read(None)

    def state(self) -> TrainingState:
        """Return what a checkpoint holds. All ranks must call this together."""
        updates, scale = int(next(iter(self.optimizer.state.values()))["step"]), self.loss_scale
        moments = {
            f"{kind}/{name}": values
            for kind in MOMENTS
            for name, values in self._read(kind).items()
        }
        good_steps = int(scale.good_steps) if scale.enabled else None
        return TrainingState(self.weights(), moments, updates, scale.value.item(), good_steps)

    def restore(self, state: TrainingState) -> None:
        """Load all of `state` but its weights, which the model had when the engine was built."""
        trained = [name for group in self._groups.values() for name in group]
        for kind in MOMENTS:
            self._write(kind, {name: state.moments[f"{kind}/{name}"] for name in trained})
        for adam_state in self.optimizer.state.values():
            adam_state["step"].fill_(state.updates)
        if self.loss_scale.enabled and state.good_steps is not None:
            self.loss_scale.value.fill_(state.loss_scale)
            self.loss_scale.good_steps.fill_(state.good_steps)

    def _micro_step(self, micro: MicroStep) -> Tensors:
        """Accumulate a pack's gradients and return its losses, without waiting for the device."""
        sums = self._call("pack_losses", micro.pack)
        losses = {name: total / micro.targets[name] for name, total in sums.items()}
        loss = torch.stack([micro.weights[name] * losses[name] for name in losses]).sum()
        # An infinite loss can have a finite gradient, and engines look only at the gradient.
        self._backward(loss * (loss.detach() * 0 + 1), micro)
        return {name: value.detach() for name, value in losses.items()}

    def _build_optimizer(self, parameters_by_group: Iterable[Iterable[Tensor]]) -> FlatAdamW:
        groups = [
            {"params": list(parameters), "weight_decay": options.weight_decay}
            for options, parameters in zip(self._groups, parameters_by_group, strict=True)
        ]
        return FlatAdamW(groups, betas=self.settings.betas, eps=self.settings.eps)

    def _call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.model, method)(*arguments)

    @abstractmethod
    def _set_up(self, weights: Tensors) -> None:
        """Make `optimizer` and `loss_scale`, with these float32 values as the master weights."""

    @abstractmethod
    def _begin_step(self) -> Tensor:
        """Return a copy of the step's loss scale, on the device."""

    @abstractmethod
    def _backward(self, loss: Tensor, micro: MicroStep) -> None:
        """Add the gradient of one pack's loss to that of the step."""

    @abstractmethod
    def _finish_step(self) -> Tensor:
        """Update the weights and the loss scale, and return the gradient's norm before clipping."""

    @abstractmethod
    def _read(self, moment: str | None) -> Tensors:
        """Copy one of Adam's moments to the CPU, or with None the master weights."""

    @abstractmethod
    def _write(self, moment: str | None, tensors: Tensors) -> None:
        """Overwrite what `_read` copies."""
