"""Settings of the whole process, which the command makes and the library leaves alone."""

import ctypes
import gc
import os
import shutil

from uniter.registration import cancel_registration

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def tune_process(runs_networks: bool) -> None:
    """Set the garbage collector and the allocator for a command, before it imports torch."""
    cancel_registration()
    # torch and transformers make most of a million objects, which stay. Searching them all for
    # garbage, again and again while they load, is a large part of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    has_gpu = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    if runs_networks and not has_gpu:
        # Or glibc returns each pass's activations to the system, and the next pass faults them in.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)  # never
