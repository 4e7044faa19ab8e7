"""Triton kernels for NVIDIA GPUs from Ampere on, and checks of whether they can be used.

Not every build of torch has Triton, so this file does not import it. Check here, and only then
import the kernel.

Each kernel is a custom operator that can be compiled and captured in a CUDA graph: none waits for
the GPU or tunes itself, and every launch depends on shapes alone.
"""

from importlib.util import find_spec

import torch

MIN_CAPABILITY = (8, 0)
HEAD_SIZE = 64
# A row of LayerNorm, and a problem of IPOT, must each stay in one program's registers.
MAX_NORM_WIDTH = 2048
MAX_IPOT_CELLS = 128 * 128

_HAS_TRITON = find_spec("triton") is not None


def device_fits(device: torch.device) -> bool:
    """Return whether the kernels compile for this device. Their tiles were chosen on Hopper."""
    if not (_HAS_TRITON and device.type == "cuda" and torch.version.cuda):
        return False
    properties = torch.cuda.get_device_properties(device)
    return (properties.major, properties.minor) >= MIN_CAPABILITY


def kernels_fit(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Return whether an encoder can use the kernels. `dropout_add_norm` also needs `norm_fits`."""
    half = dtype in (torch.bfloat16, torch.float16)
    return half and head_size == HEAD_SIZE and device_fits(device)


def norm_fits(width: int) -> bool:
    return width <= MAX_NORM_WIDTH


def ipot_fits(rows: int, columns: int) -> bool:
    """Return whether the IPOT kernel takes costs [B, rows, columns]."""
    return tile_size(rows) * tile_size(columns) <= MAX_IPOT_CELLS


def tile_size(size: int) -> int:
    """Return the smallest side of a tile that holds `size`: a power of two, from 16."""
    side = 16
    while side < size:
        side *= 2
    return side
