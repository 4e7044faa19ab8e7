"""CUDA graphs, which record a function's kernels once and then replay them in a single launch.

At the paper's batch size a GPU finishes each kernel before Python has launched the next.
"""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from uniter.batch import map_tensors, tensors_of

HEADROOM = 2  # a new signature may take this many times the memory of the largest so far


class CudaGraphs:
    """A recorder of graphs that share their memory, so a replay overwrites the last results."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._warm_up_bytes = 0

    def has_room(self) -> bool:
        """Return whether a warm-up fits beside the graphs, whose memory it cannot use."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] > HEADROOM * self._warm_up_bytes

    def warm_up[Out](self, work: Callable[[], Out]) -> Out:
        """Do the work for real, so that whatever it compiles or caches is there for `record`."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize()
        self._warm_up_bytes = max(self._warm_up_bytes, torch.cuda.memory_reserved() - before)
        return result

    def record[Out](self, work: Callable[[], Out]) -> Callable[[], Out]:
        """Return a function that does the work, always on the same memory. It is not done now."""
        pool = next((graph.pool() for graph in self._graphs), None)  # it ends with its last graph
        graph = torch.cuda.CUDAGraph()
        # Only this thread is being recorded: the loader's goes on allocating and copying.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        self._graphs.add(graph)

        def replay() -> Out:
            graph.replay()
            return result

        return replay


class GraphedFunction[In, Out]:
    """A function of nested dataclasses, lists and dicts, recorded once for each `signature_of`.

    Fields with `compare=False` are for the host. They are None in a recording, so that a function
    that reads them fails.
    """

    def __init__(self, function: Callable[[In], Out], recorder: CudaGraphs) -> None:
        self._function, self._recorder = function, recorder
        self._warmed_up: set[Hashable] = set()
        self._recordings: dict[Hashable, tuple[list[Tensor], Callable[[], Out]]] = {}

    def __call__(self, value: In) -> Out:
        signature = signature_of(value)
        if signature not in self._warmed_up:
            self._warmed_up.add(signature)
            if not self._recorder.has_room():
                self._recordings.clear()
            return self._recorder.warm_up(lambda: self._function(value))
        if signature not in self._recordings:
            static = map_tensors(torch.clone, _without_host_fields(value))
            replay = self._recorder.record(lambda: self._function(static))
            self._recordings[signature] = tensors_of(static), replay
        buffers, replay = self._recordings[signature]
        torch._foreach_copy_(buffers, tensors_of(value))
        return map_tensors(torch.clone, replay())


def signature_of(value: Any) -> Hashable:
    """Return all of `value` that a recording depends on: everything but its tensors' contents."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, list):
        return tuple(map(signature_of, value))
    if isinstance(value, dict):
        return tuple((key, signature_of(item)) for key, item in value.items())
    if is_dataclass(value):
        return tuple(signature_of(getattr(value, f.name)) for f in fields(value) if f.compare)
    return value


def _without_host_fields(value: Any) -> Any:
    if not is_dataclass(value) or isinstance(value, type):
        return value
    changes = {
        f.name: _without_host_fields(getattr(value, f.name)) if f.compare else None
        for f in fields(value)
    }
    return replace(value, **changes)
