"""Settings of the whole process, which the command makes and the library leaves alone."""

import ctypes
import gc
import shutil

from uniter.registration import cancel_registration

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def tune_process(runs_networks: bool) -> None:
    cancel_registration()
    # torch and transformers make most of a million objects, which stay. Searching them all for
    # garbage, again and again while they load, is a large part of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    if runs_networks and not shutil.which("nvidia-smi"):
        keep_freed_memory()


def keep_freed_memory() -> None:
    """Stop glibc from returning each pass's activations, only to fault them in for the next."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)  # never
