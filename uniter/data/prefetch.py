"""Loads batches, and copies them to the device, while earlier ones train."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from uniter.batch import map_tensors

AHEAD = 2


def prefetch[Key, Batch](
    load: Callable[[Key], Batch], keys: Iterable[Key], device: torch.device
) -> Generator[Batch, None, None]:
    """Yield `load(key)` on the device for each key, in order.

    A thread is enough, because the copies release the GIL. A worker process would have to send
    every batch back, which costs more than reading it.
    """
    fetch = _onto_gpu(load, device) if device.type == "cuda" else load
    pending: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as thread:
        for key in keys:
            pending.append(thread.submit(fetch, key))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all copies, because freed memory stays with the stream that had it."""
    return torch.cuda.Stream(device)


def _onto_gpu[Key, Batch](
    load: Callable[[Key], Batch], device: torch.device
) -> Callable[[Key], Batch]:
    training, copying = torch.cuda.current_stream(device), _copying_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        tensor = tensor.to(copying.device, non_blocking=True)
        tensor.record_stream(training)
        return tensor

    def fetch(key: Key) -> Batch:
        torch.cuda.set_device(copying.device)  # each thread has its own current device
        with torch.cuda.stream(copying):
            batch = map_tensors(copy, load(key))
        copying.synchronize()  # this thread waits, so that training never has to
        return batch

    return fetch
