"""What every engine does alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uniter.model.loading import UniterPreTrainedModel
from uniter.tasks.task import Pack, Runner, Step
from uniter.train.config import OptimizerSettings
from uniter.train.engine.adamw import MOMENTS, FlatAdamW
from uniter.train.engine.capture import CudaGraphs, Recorder, Replayed
from uniter.train.engine.world import World

# fp16's loss scale starts here, halves on an overflow down to 1, and doubles after this many good
# steps. These are DeepSpeed's defaults too.
INITIAL_LOSS_SCALE = 2.0**16
GROWTH_INTERVAL = 1000

Tensors = dict[str, Tensor]


class Report(NamedTuple):
    """Still on the device.

    Attributes:
        losses: this rank's part of each mean.
        gradient_norm: over all ranks, before clipping.
        loss_scale: the one that the step used.
    """

    losses: Tensors
    gradient_norm: Tensor
    loss_scale: Tensor


@dataclass
class TrainingState:
    """Whole float32 tensors by parameter name: the same under any engine and number of ranks.

    Attributes:
        moments: Adam's, as "exp_avg/NAME" and "exp_avg_sq/NAME".
        updates: Adam's step count, which leaves out steps that overflowed.
        good_steps: towards the next doubling of `loss_scale`. None unless in fp16.
    """

    weights: Tensors
    moments: Tensors
    updates: int
    loss_scale: float
    good_steps: int | None = None


@dataclass(frozen=True)
class MicroStep:
    """All that one pack's forward and backward passes depend on, besides the weights.

    Attributes:
        targets: of the whole step. Like `loss_scale` it is a tensor, for a graph to see it change.
    """

    pack: Pack
    weights: dict[str, float]
    targets: Tensor
    loss_scale: Tensor
    first: bool
    stage: int
    last: bool = field(compare=False)  # only ZeRO-3 reads it, and is never recorded


class Group(NamedTuple):
    parameters: dict[str, nn.Parameter]
    weight_decay: float


class Engine(ABC):
    """Trains a model's float32 master weights through a copy in the world's precision.

    A head that a step does not use gets a zero gradient, because that is what DeepSpeed does.
    """

    optimizer: FlatAdamW
    _replayed: Replayed[MicroStep, Tensors] | None = None

    def __init__(
        self, world: World, model: UniterPreTrainedModel, settings: OptimizerSettings
    ) -> None:
        self.world, self.model, self.settings = world, model, settings
        weights = {name: p.data for name, p in model.named_parameters()}
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._frozen = {name: weights[name] for name in weights if name not in trained}
        groups: dict[tuple[float, float, int], dict[str, nn.Parameter]] = {}
        for name, parameter in trained.items():
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0  # not biases or LayerNorm
            rate = 1.0 if name.startswith("uniter.") else settings.head_multiplier
            groups.setdefault((decay, rate, model.stage_of(name)), {})[name] = parameter
        self._rates = [(rate, stage) for _, rate, stage in groups]
        model.to(world.device, world.dtype)
        self._start([Group(members, decay) for (decay, *_), members in groups.items()], weights)

    def step(self, step: Step, learning_rate: float, stage: int = 0) -> Report:
        """One optimiser step on the weights of one stage. If not finite, it changes nothing."""
        if not self.model.training:
            self.model.train()
        self.model.enter_stage(stage)
        for group, (rate, own) in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = learning_rate * rate if own == stage else 0.0
        means: Tensors = {}
        scale = self._scale_on_device()
        targets = torch.full_like(scale, step.targets)
        for number, pack in enumerate(step.packs):
            first, last = number == 0, number == len(step.packs) - 1
            micro = MicroStep(pack, step.weights, targets, scale, first, stage, last)
            for name, value in (self._replayed or self._micro_step)(micro).items():
                means[name] = means[name] + value if name in means else value
        return Report(means, self._update(), scale)

    def use_kernels(self) -> None:
        self.optimizer.uses_kernel = True

    def use_graphs(self, recorder: Recorder | None = None) -> None:
        """Replay micro-steps as CUDA graphs. Nothing in them may depend on the host."""
        self._replayed = Replayed(self._micro_step, recorder or CudaGraphs(self.world.device))

    def _micro_step(self, micro: MicroStep) -> Tensors:
        """From a pack to its gradients, in one call that never waits for the device."""
        losses = {k: v / micro.targets for k, v in self._call("pack_losses", micro.pack).items()}
        loss = torch.stack([micro.weights[name] * losses[name] for name in losses]).sum()
        # An infinite loss can have a finite gradient, and engines look only at the gradient.
        self._backward(loss * (loss.detach() * 0 + 1), micro)
        return {name: value.detach() for name, value in losses.items()}

    @property
    def runner(self) -> Runner:
        return self.world.runner(self.model, self._call)

    def weights(self) -> Tensors:
        """The master weights, on the CPU. All ranks must call this together."""
        return self._frozen | self._read(None)

    def state(self) -> TrainingState:
        """All ranks must call this together."""
        updates = int(next(iter(self.optimizer.state.values()))["step"])
        moments = {
            f"{kind}/{name}": values
            for kind in MOMENTS
            for name, values in self._read(kind).items()
        }
        good_steps = self.good_steps if self.world.precision == "fp16" else None
        return TrainingState(self.weights(), moments, updates, self.loss_scale, good_steps)

    def restore(self, state: TrainingState) -> None:
        """Take up Adam's state. The model must have had `state.weights` when it was taken over."""
        trained = [name for name in state.weights if name not in self._frozen]
        for kind in MOMENTS:
            self._write(kind, {name: state.moments[f"{kind}/{name}"] for name in trained})
        for own in self.optimizer.state.values():
            own["step"].fill_(state.updates)
        was_fp16 = state.good_steps is not None or state.loss_scale != 1
        if self.world.precision == "fp16" and was_fp16:
            self.loss_scale, self.good_steps = state.loss_scale, state.good_steps or 0

    def _adamw(self, groups: list[Group], parameters: Iterable[Iterable[Tensor]]) -> Any:
        return FlatAdamW(
            [
                {"params": list(members), "weight_decay": group.weight_decay}
                for group, members in zip(groups, parameters, strict=True)
            ],
            betas=self.settings.betas,
            eps=self.settings.eps,
        )

    def _allocate_moments(self, masters: Iterable[Tensor]) -> None:
        for master in masters:
            self.optimizer.state_of(master)

    def _call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.model, method)(*arguments)

    @property
    @abstractmethod
    def loss_scale(self) -> float:
        """What fp16 multiplies losses by, so that small gradients survive. Otherwise 1."""

    @loss_scale.setter
    @abstractmethod
    def loss_scale(self, value: float) -> None: ...

    @property
    @abstractmethod
    def good_steps(self) -> int:
        """In fp16, the steps since the loss scale changed."""

    @good_steps.setter
    @abstractmethod
    def good_steps(self, value: int) -> None: ...

    @abstractmethod
    def _scale_on_device(self) -> Tensor: ...

    @abstractmethod
    def _start(self, groups: list[Group], weights: Tensors) -> None: ...

    @abstractmethod
    def _backward(self, loss: Tensor, micro: MicroStep) -> None: ...

    @abstractmethod
    def _update(self) -> Tensor:
        """Finish the step, and return the gradient's norm before clipping."""

    @abstractmethod
    def _read(self, moment: str | None) -> Tensors:
        """Copies of one of Adam's moments, or with None of the master weights."""

    @abstractmethod
    def _write(self, moment: str | None, tensors: Tensors) -> None: ...
