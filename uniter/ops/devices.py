"""Facts about a device: its fastest precision, whether torch supports it, and its clock."""

import time
from typing import Literal

import torch

from uniter.errors import UniterError

Precision = Literal["bf16", "fp16", "fp32"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def native_precision(device: torch.device) -> Precision:
    """Return bf16 only where the hardware has it, since emulating it is many times slower."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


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
    """Wait for the device to finish its work, and return the time in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
