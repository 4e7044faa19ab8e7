"""Where and in what precision a detector's convolutions run."""

import os
from itertools import pairwise
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

from uniter.errors import UniterError
from uniter.ops.devices import check_supported
from uniter.ops.precision import DTYPES, native_precision

Network = TypeVar("Network", bound=nn.Module)


class Runtime:
    """By default, this process's GPU if there is one, in the device's fastest precision."""

    def __init__(
        self, device: torch.device | str | None = None, precision: str | None = None
    ) -> None:
        if device is None:
            has_gpu = torch.cuda.is_available()
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu"
        try:
            self.device = torch.device(device)
            check_supported(self.device)
            torch.empty(1, device=self.device)
        except (RuntimeError, AssertionError) as error:
            raise UniterError(f"Cannot use the device {device} ({error}). Name another.") from error
        self.dtype = DTYPES[precision or native_precision(self.device)]

    def tune(self, network: Network) -> Network:
        """Make a convolutional network fast, in place. It must then run under `autocast`."""
        _fold_batch_norms(network.eval())
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network.to(self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)


def _fold_batch_norms(network: nn.Module) -> None:
    """torchvision, timm and detectron2 all list a norm right after its convolution."""
    for (_, conv), (name, norm) in pairwise(list(network.named_modules())):
        if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
            epsilon = getattr(norm, "eps", 1e-5)  # DETR's norm has this value built in.
            statistics = (norm.running_mean, norm.running_var, epsilon, norm.weight, norm.bias)
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            network.set_submodule(name, nn.Identity())
