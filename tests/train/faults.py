"""Kernels and graphs made to be wrong, to crash and to hang, on a CPU that pretends to be a GPU."""

import ctypes
import signal
import time
from contextlib import ExitStack

import pytest
import torch

from tests.pretend_gpu import Traces, attention_from_offsets, interpreting
from uniter.ops.kernels import adamw, attention, gelu, ipot, norm

KEPT_OPEN = ExitStack()


def pretend(patch):
    def prepare_attention(segments, heads, head_size, dtype, kernels):
        return attention.ShortAttention(segments) if kernels else attention_from_offsets(segments)

    patch.setattr("uniter.model.encoder.prepare_attention", prepare_attention)
    patch.setattr("uniter.train.engine.base.CudaGraphs", lambda device: Traces())
    patch.setattr("uniter.loading.self_check.kernels_fit", lambda *_: True)
    patch.setattr("uniter.train.fast_paths.attention_path", lambda *_: "flash")


def in_the_child(fault):
    """Plant a fault in the self-check's child, whose `sitecustomize` module calls this."""
    patch = pytest.MonkeyPatch()
    KEPT_OPEN.enter_context(interpreting())
    pretend(patch)
    globals()[fault](patch)


def wrap(patch, owner, name, change):
    """Make `owner.name(...)` call `change(original, ...)`."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: change(original, *args, **options))


def crashing_kernel(patch):
    patch.setattr(attention, "_launch", lambda *_, **__: ctypes.string_at(0))


def hanging_graph(patch):
    def record(self, work):
        if signal.alarm(0):  # brings the child's own alarm forward, if it has set one
            signal.alarm(1)
        time.sleep(100)

    patch.setattr(Traces, "record", record)


def stale_graph(patch):
    """Make every replay return what the first one did."""

    def record(original, self, work):
        result = original(self, work)()
        return lambda: result

    wrap(patch, Traces, "record", record)


def wrong_on_the_longest_sequence(patch):
    def attend(original, qkv, offsets, *rest):
        context, sums = original(qkv, offsets, *rest)
        last_row = offsets[1:][offsets.diff().argmax()] - 1
        return context.index_fill(0, last_row.long(), 0), sums

    wrap(patch, attention, "_attend", attend)


def wrong_gradient(patch):
    def backward(original, *arguments):
        d_values, d_bias = original(*arguments)
        return d_values, 1.05 * d_bias

    wrap(patch, gelu, "_gelu_backward", backward)


def nan(patch):
    wrap(patch, ipot, "_ipot", lambda original, *problem: original(*problem) * torch.nan)


def too_much_dropout(patch):
    wrap(patch, attention, "dropped_levels", lambda original, p: original(2 * p))


def one_mask_for_ever(patch):
    patch.setattr(norm, "draw_seed", lambda p, device: torch.tensor(1) if p else None)


def another_mask_in_the_norms_backward(patch):
    def backward(original, *arguments):
        *tensors, seed, probability = arguments
        return original(*tensors, None if seed is None else seed + 1, probability)

    wrap(patch, norm, "_norm_backward", backward)


def another_mask_in_attentions_backward(patch):
    def backward(original, d_context, qkv, offsets, seed, *rest):
        return original(d_context, qkv, offsets, None if seed is None else seed + 1, *rest)

    wrap(patch, attention, "_attend_backward", backward)


def no_weight_decay(patch):
    def step(original, *buffers, **options):
        original(*buffers, **options | {"weight_decay": 0})

    wrap(patch, adamw, "adamw_step", step)
