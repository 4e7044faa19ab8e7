"""DeepSpeed's ZeRO, through Accelerate."""

from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as zero
from torch import Tensor, nn

from uniter.train.engine import flat
from uniter.train.engine.base import (
    GROWTH_INTERVAL,
    INITIAL_LOSS_SCALE,
    Engine,
    Group,
    MicroStep,
    Tensors,
)


class ZeroEngine(Engine):
    def _prepare(
        self, module: nn.Module, groups: list[Group], parameters: Iterable[Iterable[Tensor]]
    ) -> None:
        accelerator = self.world.accelerator
        # Left out, this would be 1. Zero means no clipping.
        config = accelerator.deepspeed_plugin.deepspeed_config
        config["gradient_clipping"] = self.settings.max_grad_norm or 0.0
        self.optimizer = self._adamw(groups, parameters)
        self._engine, _ = accelerator.prepare(module, self.optimizer)
        assert isinstance(self._engine, deepspeed.DeepSpeedEngine)
        self._good_steps = 0
        if self.world.precision == "fp16":
            self.loss_scale = INITIAL_LOSS_SCALE

    @property
    def loss_scale(self) -> float:
        return float(self._engine.optimizer.loss_scale)

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._engine.optimizer.loss_scaler.cur_scale = value

    @property
    def good_steps(self) -> int:
        return self._good_steps

    @good_steps.setter
    def good_steps(self, value: int) -> None:
        self._good_steps = value

    def _scale_on_device(self) -> Tensor:
        return torch.full((), self.loss_scale, device=self.world.device)

    def _deepspeed_backward(self, loss: Tensor, last: bool) -> None:
        """If `last`, Accelerate also takes the optimiser's step."""
        self.world.accelerator.sync_gradients = last
        self.world.accelerator.backward(loss)

    def _update(self) -> Tensor:
        overflow = self._engine.optimizer.overflow
        norm = torch.inf if overflow else self._engine.get_global_grad_norm()
        if self.world.precision == "fp16":
            self._adapt_loss_scale(overflow)
        return torch.as_tensor(norm, dtype=torch.float32, device=self.world.device)

    def _adapt_loss_scale(self, overflow: bool) -> None:
        # DeepSpeed's own scaler doubles before it unscales, which halves that step's gradient.
        self._good_steps = 0 if overflow else (self._good_steps + 1) % GROWTH_INTERVAL
        if self._good_steps == 0:
            self.loss_scale = max(self.loss_scale * (0.5 if overflow else 2), 1)

    def _gather(self, parameter: Tensor, moment: str | None) -> Tensor:
        if moment:
            return zero.safe_get_full_optimizer_state(parameter, moment)
        return zero.safe_get_full_fp32_param(parameter)


class FlatZeroEngine(ZeroEngine):
    """ZeRO-1 and ZeRO-2, whose work per parameter would cost more than the model's arithmetic.

    DeepSpeed sees a module of one flat parameter per group. The real model runs outside it, and
    the gradients of all packs go in together, so there is one reduction per step.
    """

    def _start(self, groups: list[Group], weights: Tensors) -> None:
        self._groups = [flat.FlatGroup(group, self.world.device) for group in groups]
        self._flat = nn.ParameterList(group.flatten(weights) for group in self._groups)
        self._prepare(_FlatModule(self._flat), groups, ([parameter] for parameter in self._flat))
        # Only now: DeepSpeed has moved the flat parameters into buffers of its own.
        for group, parameter in zip(self._groups, self._flat, strict=True):
            group.bind(parameter)
        self._allocate_moments(p for group in self.optimizer.param_groups for p in group["params"])
        # Left to itself, DeepSpeed links only the first group's moments to their parameters.
        self._engine.optimizer._lazy_init_hp_params_optimizer_state()
        # It takes its norm of a float64 copy, so give it less to copy.
        norm = self._engine.optimizer.get_grad_norm_direct
        self._engine.optimizer.get_grad_norm_direct = lambda gradients, *rest, **options: norm(
            [flat.row_norms(each) for each in gradients], *rest, **options
        )
        # It also skips a step whose norm is not finite, so this pass and its wait add nothing.
        if not self._engine.optimizer.cpu_offload:
            self._engine.optimizer.check_overflow = lambda **_: None
        # Its masters came from the half-precision copy.
        self._write(None, weights)

    def _backward(self, loss: Tensor, micro: MicroStep) -> None:
        # DeepSpeed averages over ranks, where we want their sum.
        flat.backward(loss * (self.world.size * micro.loss_scale), self._groups, micro.first)

    def _update(self) -> Tensor:
        self._deepspeed_backward(self._engine([g.gradient for g in self._groups]), last=True)
        return super()._update()

    def _read(self, moment: str | None) -> Tensors:
        tensors: Tensors = {}
        for group, parameter in zip(self._groups, self._flat, strict=True):
            tensors |= group.unflatten(self._gather(parameter, moment))
        return tensors

    def _write(self, moment: str | None, tensors: Tensors) -> None:
        for group, parameter in zip(self._groups, self._flat, strict=True):
            if moment:
                zero.safe_set_full_optimizer_state(parameter, group.flatten(tensors), moment)
            else:
                zero.safe_set_full_fp32_param(parameter, group.flatten(tensors))


class Zero3Engine(ZeroEngine):
    """ZeRO-3 gathers each module's parameters as it runs, so it must see the real model."""

    def _start(self, groups: list[Group], weights: Tensors) -> None:
        self._parameters = {name: p for group in groups for name, p in group.parameters.items()}
        self._prepare(_Caller(self.model), groups, (g.parameters.values() for g in groups))
        self._allocate_moments(self._engine.optimizer.fp32_partitioned_groups_flat)
        self._write(None, weights)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._engine(method, *arguments)

    def _backward(self, loss: Tensor, micro: MicroStep) -> None:
        self._deepspeed_backward(loss * self.world.size, micro.last)

    def _read(self, moment: str | None) -> Tensors:
        return {
            name: self._gather(parameter, moment).to("cpu", copy=True)
            for name, parameter in self._parameters.items()
        }

    def _write(self, moment: str | None, tensors: Tensors) -> None:
        # DeepSpeed's setters for whole tensors fail on sizes that the ranks do not divide.
        for name, parameter in self._parameters.items():
            values = tensors[name].flatten()
            own = F.pad(values, (0, -len(values) % self.world.size)).view(self.world.size, -1)
            if moment:
                zero.safe_set_local_optimizer_state(parameter, own[self.world.rank], moment)
            else:
                zero.safe_set_local_fp32_param(parameter, own[self.world.rank])


class _FlatModule(nn.Module):
    def __init__(self, flat_parameters: nn.ParameterList) -> None:
        super().__init__()
        self.flat = flat_parameters

    def forward(self, gradients: list[Tensor]) -> Tensor:
        """A stand-in loss whose gradients are `gradients`."""
        return _ReadyGradients.apply(gradients, *self.flat)


class _ReadyGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.dtype = gradients, parameters[0].dtype
        return gradients[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient.to(ctx.dtype) for gradient in ctx.gradients)


class _Caller(nn.Module):
    """Lets any method of the model run inside the hooks that ZeRO-3 puts around `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self.model, method)(*arguments)
