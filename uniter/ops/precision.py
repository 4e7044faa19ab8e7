"""Which floating-point format a device computes in fastest."""

from typing import Literal

import torch

Precision = Literal["bf16", "fp16", "fp32"]
DTYPES: dict[str, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def native_precision(device: torch.device) -> Precision:
    """bf16 where the hardware has it. Emulated, it is many times slower than the alternative."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
