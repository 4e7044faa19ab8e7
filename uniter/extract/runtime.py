"""Where and in what precision a detector's convolutions run."""

import os

import torch

from uniter.errors import UniterError
from uniter.extract.detectron2_child.tuning import Network, autocast, tune
from uniter.ops.devices import check_supported
from uniter.ops.precision import DTYPES, native_precision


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
        return tune(network, self.device, self.dtype)

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype)
