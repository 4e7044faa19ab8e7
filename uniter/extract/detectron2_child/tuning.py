"""Both processes speed up a convolutional network in the same way."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

Network = TypeVar("Network", bound=nn.Module)


@dataclass(eq=False)
class Tuner:
    """A tuner runs convolutions on one device, in one precision."""

    device: torch.device
    dtype: torch.dtype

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
    # torchvision, timm and detectron2 all list a norm right after its convolution.
    for (_, conv), (name, norm) in pairwise(list(network.named_modules())):
        if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
            epsilon = getattr(norm, "eps", 1e-5)  # DETR's norm has this value built in.
            statistics = (norm.running_mean, norm.running_var, epsilon, norm.weight, norm.bias)
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            network.set_submodule(name, nn.Identity())
