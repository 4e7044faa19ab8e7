"""One device, without DeepSpeed. A step never waits for the GPU."""

import torch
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


class PlainEngine(Engine):
    def _start(self, groups: list[Group], weights: Tensors) -> None:
        device = self.world.device
        self._groups = [flat.FlatGroup(group, device) for group in groups]
        self._masters = [nn.Parameter(group.flatten(weights)) for group in self._groups]
        # In fp32 these are the masters themselves.
        self._copies = [master.detach().to(self.world.dtype) for master in self._masters]
        for group, master, copy in zip(self._groups, self._masters, self._copies, strict=True):
            master.grad = group.gradient
            group.bind(copy)
        self.optimizer = self._adamw(groups, ([master] for master in self._masters))
        self._allocate_moments(self._masters)
        scale = INITIAL_LOSS_SCALE if self.world.precision == "fp16" else 1.0
        self._scale = torch.tensor(scale, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)

    @property
    def loss_scale(self) -> float:
        return self._scale.item()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._scale.fill_(value)

    @property
    def good_steps(self) -> int:
        return int(self._good_steps)

    @good_steps.setter
    def good_steps(self, value: int) -> None:
        self._good_steps.fill_(value)

    def _scale_on_device(self) -> Tensor:
        return self._scale.clone()

    def _backward(self, loss: Tensor, micro: MicroStep) -> None:
        flat.backward(loss * micro.loss_scale, self._groups, micro.first)

    @torch.no_grad()
    def _update(self) -> Tensor:
        norm = flat.gradient_norm(self._groups) / self._scale
        excess = ((norm + 1e-6) / (self.settings.max_grad_norm or torch.inf)).clamp(min=1)
        overflow = (~norm.isfinite()).float()
        self.optimizer.update(excess * self._scale, overflow, self._copies)
        if self.world.precision == "fp16":
            torch._amp_update_scale_(
                self._scale, self._good_steps, overflow, 2, 0.5, GROWTH_INTERVAL
            )
            self._scale.clamp_(min=1)
        return norm

    def _buffers(self, moment: str | None) -> list[tuple[flat.FlatGroup, Tensor]]:
        return [
            (group, self.optimizer.state[master][moment] if moment else master.detach())
            for group, master in zip(self._groups, self._masters, strict=True)
        ]

    def _read(self, moment: str | None) -> Tensors:
        parts = (group.unflatten(buffer) for group, buffer in self._buffers(moment))
        return {name: values for part in parts for name, values in part.items()}

    def _write(self, moment: str | None, tensors: Tensors) -> None:
        for group, buffer in self._buffers(moment):
            buffer.copy_(group.flatten(tensors))
