"""The engine for one device, without DeepSpeed. Its steps never wait for the GPU."""

import torch
from torch import Tensor, nn

from uniter.train.engine import flat
from uniter.train.engine.base import Engine, LossScale, MicroStep
from uniter.train.engine.flat import FlatGroup, Tensors


class PlainEngine(Engine):
    def _set_up(self, weights: Tensors) -> None:
        world = self.world
        self._flat_groups = [FlatGroup(group, world.device) for group in self._groups.values()]
        self._masters = [nn.Parameter(group.flatten(weights)) for group in self._flat_groups]
        # In fp32 these are the masters themselves.
        self._copies = [master.detach().to(world.dtype) for master in self._masters]
        for group, master, copy in zip(self._flat_groups, self._masters, self._copies, strict=True):
            master.grad = group.gradient
            group.bind(copy)
        self.optimizer = self._build_optimizer([master] for master in self._masters)
        self.optimizer.allocate_state(self._masters)
        self.loss_scale = LossScale(world.precision == "fp16", world.device)

    def _begin_step(self) -> Tensor:
        return self.loss_scale.value.clone()

    def _backward(self, loss: Tensor, micro: MicroStep) -> None:
        flat.backward(loss * micro.loss_scale, self._flat_groups, micro.first)

    @torch.no_grad()
    def _finish_step(self) -> Tensor:
        norms = torch.cat([flat.row_norms(group.gradient) for group in self._flat_groups])
        norm = norms.double().norm().float() / self.loss_scale.value
        clipping = ((norm + 1e-6) / (self.settings.max_grad_norm or torch.inf)).clamp(min=1)
        overflow = (~norm.isfinite()).float()
        self.optimizer.update(clipping * self.loss_scale.value, overflow, self._copies)
        self.loss_scale.update(overflow)
        return norm

    def _read(self, moment: str | None) -> Tensors:
        tensors: Tensors = {}
        for group, master in zip(self._flat_groups, self._masters, strict=True):
            tensors |= group.unflatten(self._buffer(master, moment))
        return tensors

    def _write(self, moment: str | None, tensors: Tensors) -> None:
        for group, master in zip(self._flat_groups, self._masters, strict=True):
            self._buffer(master, moment).copy_(group.flatten(tensors))

    def _buffer(self, master: Tensor, moment: str | None) -> Tensor:
        return self.optimizer.state[master][moment] if moment else master.detach()
