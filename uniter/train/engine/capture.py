"""Recording a function's kernels once, to replay them in a single launch.

At the paper's batch size a GPU finishes each kernel before Python has launched the next.
"""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from uniter.batch import map_tensors, tensors_of


class Recorder(Protocol):
    def rehearse[Out](self, work: Callable[[], Out]) -> Out:
        """Do the work for real, so that whatever it compiles or caches is there."""

    def record[Out](self, work: Callable[[], Out]) -> Callable[[], Out]:
        """Without doing the work, make what repeats it on the same memory."""


class CudaGraphs:
    """The graphs share their working memory, so a replay overwrites the results of the last."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def rehearse[Out](self, work: Callable[[], Out]) -> Out:
        # A pool ends with its last graph, and `Replayed` has dropped them all.
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize()
        return result

    def record[Out](self, work: Callable[[], Out]) -> Callable[[], Out]:
        graph = torch.cuda.CUDAGraph()
        # Only this thread is being recorded: the loader's goes on allocating and copying.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()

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
        form = _form(value)
        if form not in self._rehearsed:
            self._rehearsed.add(form)
            # A rehearsal cannot use the recordings' memory, and would double the peak.
            self._recordings.clear()
            return self._recorder.rehearse(lambda: self._function(value))
        if form not in self._recordings:
            fixed = map_tensors(torch.clone, _without_host_fields(value))
            replay = self._recorder.record(lambda: self._function(fixed))
            self._recordings[form] = tensors_of(fixed), replay
        buffers, replay = self._recordings[form]
        torch._foreach_copy_(buffers, tensors_of(value))
        return map_tensors(torch.clone, replay())


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, list):
        return tuple(map(_form, value))
    if isinstance(value, dict):
        return tuple((key, _form(each)) for key, each in value.items())
    if is_dataclass(value):
        return tuple(_form(getattr(value, each.name)) for each in fields(value) if each.compare)
    return value


def _without_host_fields(value: Any) -> Any:
    if not is_dataclass(value) or isinstance(value, type):
        return value
    own = {
        each.name: _without_host_fields(getattr(value, each.name)) if each.compare else None
        for each in fields(value)
    }
    return replace(value, **own)
