"""Recording a function's kernels once, to replay them in a single launch.

At the paper's batch size a GPU finishes each kernel before Python has launched the next.
"""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from uniter.batch import map_tensors, tensors_of

ROOM_TO_SPARE = 2  # a new form may take this many times the memory of the largest so far


class Recorder(Protocol):
    def has_room(self) -> bool:
        """Whether a rehearsal fits in memory beside the recordings, whose memory it cannot use."""

    def rehearse[Out](self, work: Callable[[], Out]) -> Out:
        """Do the work for real, so that whatever it compiles or caches is there."""

    def record[Out](self, work: Callable[[], Out]) -> Callable[[], Out]:
        """Without doing the work, make what repeats it on the same memory."""


class CudaGraphs:
    """The graphs share their working memory, so a replay overwrites the results of the last."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._rehearsal_bytes = 0

    def has_room(self) -> bool:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] > ROOM_TO_SPARE * self._rehearsal_bytes

    def rehearse[Out](self, work: Callable[[], Out]) -> Out:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize()
        self._rehearsal_bytes = max(self._rehearsal_bytes, torch.cuda.memory_reserved() - before)
        return result

    def record[Out](self, work: Callable[[], Out]) -> Callable[[], Out]:
        # A pool ends with its last graph.
        pool = next((graph.pool() for graph in self._graphs), None)
        graph = torch.cuda.CUDAGraph()
        # Only this thread is being recorded: the loader's goes on allocating and copying.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        self._graphs.add(graph)

        def replay() -> Out:
            graph.replay()
            return result

        return replay


class Replayed[In, Out]:
    """`function`, recorded once for each form of its input: nested dataclasses, lists and dicts.

    Only the values in tensors may differ within a form. Fields that are left out of comparison are
    for the host, and are None in a recording, so that a function that reads them fails.
    """

    def __init__(self, function: Callable[[In], Out], recorder: Recorder) -> None:
        self._function, self._recorder = function, recorder
        self._rehearsed: set[Hashable] = set()
        self._recordings: dict[Hashable, tuple[list[Tensor], Callable[[], Out]]] = {}

    def __call__(self, value: In) -> Out:
        form = form_of(value)
        if form not in self._rehearsed:
            self._rehearsed.add(form)
            if not self._recorder.has_room():
                self._recordings.clear()
            return self._recorder.rehearse(lambda: self._function(value))
        if form not in self._recordings:
            fixed = map_tensors(torch.clone, _without_host_fields(value))
            replay = self._recorder.record(lambda: self._function(fixed))
            self._recordings[form] = tensors_of(fixed), replay
        buffers, replay = self._recordings[form]
        torch._foreach_copy_(buffers, tensors_of(value))
        return map_tensors(torch.clone, replay())


def form_of(value: Any) -> Hashable:
    """All of `value` that a recording depends on: everything but the contents of its tensors."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, list):
        return tuple(map(form_of, value))
    if isinstance(value, dict):
        return tuple((key, form_of(each)) for key, each in value.items())
    if is_dataclass(value):
        return tuple(form_of(getattr(value, each.name)) for each in fields(value) if each.compare)
    return value


def _without_host_fields(value: Any) -> Any:
    if not is_dataclass(value) or isinstance(value, type):
        return value
    own = {
        each.name: _without_host_fields(getattr(value, each.name)) if each.compare else None
        for each in fields(value)
    }
    return replace(value, **own)
