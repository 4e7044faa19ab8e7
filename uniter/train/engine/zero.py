"""The engines for DeepSpeed's ZeRO stages, which they reach through Accelerate."""

from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as zero
from torch import Tensor, nn

from uniter.train.engine import flat
from uniter.train.engine.base import Engine, LossScale, MicroStep
from uniter.train.engine.flat import FlatGroup, Tensors


class ZeroEngine(Engine):
    """The part that all ZeRO stages share."""

    def _prepare(self, module: nn.Module, parameters_by_group: Iterable[Iterable[Tensor]]) -> None:
        accelerator = self.world.accelerator
        # Left out, this would be 1. Zero means no clipping.
        config = accelerator.deepspeed_plugin.deepspeed_config
        config["gradient_clipping"] = self.settings.max_grad_norm or 0.0
        self.optimizer = self._build_optimizer(parameters_by_group)
        self._deepspeed, _ = accelerator.prepare(module, self.optimizer)
        assert isinstance(self._deepspeed, deepspeed.DeepSpeedEngine)
        # DeepSpeed's own scaler doubles before it unscales, which halves that step's gradient.
        # Ours stays on the host, where DeepSpeed reads it.
        self.loss_scale = LossScale(self.world.precision == "fp16", "cpu")

    def _begin_step(self) -> Tensor:
        scale = self.loss_scale.value.item()
        if self.loss_scale.enabled:
            self._deepspeed.optimizer.loss_scaler.cur_scale = scale
        return torch.full((), scale, device=self.world.device)

    def _deepspeed_backward(self, loss: Tensor, last: bool) -> None:
        """Run DeepSpeed's backward pass, and after the `last` one its optimiser step."""
        self.world.accelerator.sync_gradients = last
        self.world.accelerator.backward(loss)

    def _finish_step(self) -> Tensor:
        overflow = bool(self._deepspeed.optimizer.overflow)
        norm = torch.inf if overflow else self._deepspeed.get_global_grad_norm()
        self.loss_scale.update(torch.tensor(float(overflow)))
        return torch.as_tensor(norm, dtype=torch.float32, device=self.world.device)

    def _gather(self, parameter: Tensor, moment: str | None) -> Tensor:
        if moment:
            return zero.safe_get_full_optimizer_state(parameter, moment)
        return zero.safe_get_full_fp32_param(parameter)


class FlatZeroEngine(ZeroEngine):
    """ZeRO-1 and ZeRO-2, whose work per parameter would cost more than the model's arithmetic.

    DeepSpeed sees a module of one flat parameter per group. The real model runs outside it, and
    the gradients of all packs go in together, so there is one reduction per step.
    """

    def _set_up(self, weights: Tensors) -> None:
        self._flat_groups = [FlatGroup(group, self.world.device) for group in self._groups.values()]
        self._buffers = nn.ParameterList(group.flatten(weights) for group in self._flat_groups)
        self._prepare(_FlatModule(self._buffers), ([buffer] for buffer in self._buffers))
        # Only now, as DeepSpeed has moved the flat parameters into memory of its own.
        for group, buffer in zip(self._flat_groups, self._buffers, strict=True):
            group.bind(buffer)
        self.optimizer.allocate_state(p for g in self.optimizer.param_groups for p in g["params"])
        sharded = self._deepspeed.optimizer
        # Left to itself, DeepSpeed links only the first group's moments to their parameters.
        sharded._lazy_init_hp_params_optimizer_state()
        # It takes its norm of a float64 copy, so give it less to copy.
        norm = sharded.get_grad_norm_direct
        sharded.get_grad_norm_direct = lambda gradients, *rest, **options: norm(
            list(map(flat.row_norms, gradients)), *rest, **options
        )
        # It also skips a step whose norm is not finite, so this pass and its wait add nothing.
        if not sharded.cpu_offload:
            sharded.check_overflow = lambda **_: None
        self._write(None, weights)  # its masters came from the half-precision copy

    def _backward(self, loss: Tensor, micro: MicroStep) -> None:
        # DeepSpeed averages over ranks, where we want their sum.
        flat.backward(loss * (self.world.size * micro.loss_scale), self._flat_groups, micro.first)

    def _finish_step(self) -> Tensor:
        gradients = [group.gradient for group in self._flat_groups]
        self._deepspeed_backward(self._deepspeed(gradients), last=True)
        return super()._finish_step()

    def _read(self, moment: str | None) -> Tensors:
        tensors: Tensors = {}
        for group, buffer in zip(self._flat_groups, self._buffers, strict=True):
            tensors |= group.unflatten(self._gather(buffer, moment))
        return tensors

    def _write(self, moment: str | None, tensors: Tensors) -> None:
        for group, buffer in zip(self._flat_groups, self._buffers, strict=True):
            if moment:
                zero.safe_set_full_optimizer_state(buffer, group.flatten(tensors), moment)
            else:
                zero.safe_set_full_fp32_param(buffer, group.flatten(tensors))


class Zero3Engine(ZeroEngine):
    """ZeRO-3 gathers each module's parameters as it runs, so it must see the real model."""

    def _set_up(self, weights: Tensors) -> None:
        groups = self._groups.values()
        self._parameters = {name: p for group in groups for name, p in group.items()}
        self._prepare(_MethodCaller(self.model), (group.values() for group in groups))
        self.optimizer.allocate_state(self._deepspeed.optimizer.fp32_partitioned_groups_flat)
        self._write(None, weights)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._deepspeed(method, *arguments)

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
            shards = F.pad(values, (0, -len(values) % self.world.size)).view(self.world.size, -1)
            if moment:
                zero.safe_set_local_optimizer_state(parameter, shards[self.world.rank], moment)
            else:
                zero.safe_set_local_fp32_param(parameter, shards[self.world.rank])


class _FlatModule(nn.Module):
    def __init__(self, flat_parameters: nn.ParameterList) -> None:
        super().__init__()
        self.flat = flat_parameters

    def forward(self, gradients: list[Tensor]) -> Tensor:
        """Return a stand-in loss whose gradients are `gradients`."""
        return _ReadyGradients.apply(gradients, *self.flat)


class _ReadyGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.dtype = gradients, parameters[0].dtype
        return gradients[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient.to(ctx.dtype) for gradient in ctx.gradients)


class _MethodCaller(nn.Module):
    """A wrapper that runs any method of the model inside ZeRO-3's hooks around `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self.model, method)(*arguments)
