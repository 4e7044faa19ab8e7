"""Stand-ins with which a CPU runs the paths that are for GPUs."""

from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.torch_version import TorchVersion


@contextmanager
def interpreting():
    """Send launches to Triton's interpreter.

    `TRITON_INTERPRET` is read when Triton is first imported, which torch may have done already, and
    could not be turned off again for the tests that compile.
    """
    import triton
    from triton.runtime import interpreter

    if TorchVersion(triton.__version__) < "3.7" and TorchVersion(np.__version__) >= "2.4":
        pytest.skip("Triton 3.6's interpreter cannot loop under NumPy 2.4 or later")
    interpreted = cache(interpreter.InterpretedFunction)

    def launch(kernel, *arguments, **options):
        return interpreted(kernel.fn).run(*arguments, **options)

    def call(function, *arguments, **options):
        return interpreted(function.fn).rewrite()(*arguments, **options)

    # Triton would patch its own library, where `sum` is, again at each call and never undo it.
    library = interpreter._patch_lang(triton.language.sum.fn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", launch)
        patch.setattr(triton.JITFunction, "__call__", call)
        yield
    library.restore()


class Traces:
    """A CPU's stand-in for `CudaGraphs`, which keeps one call's operators with their arguments.

    A replay misses whatever the host decided, and recording fails on any read of a tensor's value.
    """

    def __init__(self, written=()):
        self.written, self.recordings, self.replays, self.room = written, 0, 0, True

    def has_room(self):
        return self.room

    def warm_up(self, work):
        return work()

    def record(self, work):
        before, generator = [tensor.clone() for tensor in self.written], torch.get_rng_state()
        trace = make_fx(work)()
        for tensor, values in zip(self.written, before, strict=True):
            tensor.copy_(values)
        torch.set_rng_state(generator)
        self.recordings += 1

        def replay():
            self.replays += 1
            with torch.no_grad():
                return trace()

        return replay


def attention_from_offsets(segments, *_):
    """Return an attention function that, like the GPU's, knows a pack only by tensors."""

    def attend(qkv, probability):
        owners = torch.searchsorted(segments.offsets, torch.arange(len(qkv)), right=True)
        query, key, value = qkv.permute(1, 2, 0, 3)
        mask = owners[:, None] == owners
        return F.scaled_dot_product_attention(query, key, value, mask, probability).transpose(0, 1)

    return attend
