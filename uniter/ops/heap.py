"""Keeping freed memory on a CPU, as torch's allocator does on a GPU."""

import ctypes

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory(device: torch.device) -> None:
    """Or glibc returns each pass's activations to the system, and the next pass faults them in."""
    if device.type == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)  # never
