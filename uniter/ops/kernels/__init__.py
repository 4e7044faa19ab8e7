"""Triton kernels for NVIDIA GPUs from Ampere on, and which work they take.

This file imports no Triton, which not every build of torch has. Ask here, then import the kernel.

Each kernel is a custom operator that can be compiled and captured in a CUDA graph: none waits for
the GPU or tunes itself, and every launch depends on shapes alone.
"""

from importlib.util import find_spec

import torch

LEAST_CAPABILITY = (8, 0)
HEAD_SIZE = 64
# A row of LayerNorm, and a problem of IPOT, must each stay in one program's registers.
MAX_NORM_WIDTH = 2048
MAX_IPOT_CELLS = 128 * 128

_HAS_TRITON = find_spec("triton") is not None


def device_fits(device: torch.device) -> bool:
    """Whether the kernels compile for this device. Their tiles were chosen on Hopper."""
    if not (_HAS_TRITON and device.type == "cuda" and torch.version.cuda):
        return False
    properties = torch.cuda.get_device_properties(device)
    return (properties.major, properties.minor) >= LEAST_CAPABILITY


def kernels_fit(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether an encoder can use the kernels. `dropout_add_norm` also needs `norm_fits`."""
    half = dtype in (torch.bfloat16, torch.float16)
    return half and head_size == HEAD_SIZE and device_fits(device)


def norm_fits(width: int) -> bool:
    return width <= MAX_NORM_WIDTH


def ipot_fits(rows: int, columns: int) -> bool:
    """Whether the IPOT kernel takes costs [B, rows, columns]."""
    return tile_size(rows) * tile_size(columns) <= MAX_IPOT_CELLS


def tile_size(size: int) -> int:
    """The least side of a tile that holds `size`. Triton's are powers of two."""
    side = 16
    while side < size:
        side *= 2
    return side
