"""Whether torch can run on a device, and how long its work takes."""

import time

import torch

from uniter.errors import UniterError


def check_supported(device: torch.device) -> None:
    """Refuse a GPU that is older than all that torch was built for, such as a V100."""
    if device.type != "cuda" or not torch.version.cuda:
        return
    built_for = [int(name.split("_")[1].rstrip("af")) for name in torch.cuda.get_arch_list()]
    major, minor = torch.cuda.get_device_capability(device)
    if built_for and 10 * major + minor < min(built_for):
        raise UniterError(
            f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)}, "
            f"of compute capability {major}.{minor}. Use a GPU of {min(built_for) / 10} or above, "
            "or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )


def clock(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
