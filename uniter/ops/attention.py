"""Self-attention within each segment of a pack, with dropout on the attention weights.

An `Attention` is prepared once for a pack and shared by all layers. It maps queries, keys and
values [tokens, 3, heads, head_size] and a dropout probability to [tokens, heads, head_size].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uniter.batch import Segments, starts_of
from uniter.ops.dropout import dropout

Attention = Callable[[Tensor, float], Tensor]


def prepare_attention(
    segments: Segments, heads: int, head_size: int, dtype: torch.dtype, kernels: bool = False
) -> Attention:
    """Return the fastest implementation for this pack. `kernels` selects the Triton one."""
    if kernels:
        from uniter.ops.kernels.attention import ShortAttention

        return ShortAttention(segments)
    if attention_path(segments.offsets.device, dtype, head_size) == "flash":
        return FlashAttention(segments)
    return GroupedAttention(segments, heads)


def attention_path(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """Return "flash" or "grouped": what `prepare_attention` picks without the Triton kernels."""
    flash = (
        device.type == "cuda"
        and dtype in (torch.bfloat16, torch.float16)
        and head_size % 8 == 0
        and head_size <= 128
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_properties(device).major >= 8
    )
    return "flash" if flash else "grouped"


class ReferenceAttention:
    """Attention as it is defined, one segment at a time, to check the others against."""

    def __init__(self, segments: Segments) -> None:
        self.lengths = segments.lengths.tolist()

    def __call__(self, qkv: Tensor, probability: float) -> Tensor:
        contexts = []
        for segment in qkv.split(self.lengths):
            query, key, value = segment.permute(1, 2, 0, 3)
            weights = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1)
            contexts.append((F.dropout(weights, probability) @ value).transpose(0, 1))
        return torch.cat(contexts)


class PaddedAttention:
    """Attention as it is defined, on padded sequences. It can be exported, and give its weights.

    Args:
        rows: [B, S], the pack's row at each padded position. At padding, any will do.
        places: [tokens], each row's index among the B * S positions.
        visible: [B, 1, S or 1, S], true where a query may see a key.
        queries: [B, S], true at real positions. If given, `weights` collects each call's
            [B, heads, S, S].
    """

    def __init__(
        self, rows: Tensor, places: Tensor, visible: Tensor, queries: Tensor | None = None
    ) -> None:
        self.rows, self.places, self.queries = rows, places, queries
        # Not infinite, since a query of padding may see no key at all.
        self.bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        self.weights: list[Tensor] = []
        self.indices: list[Tensor] = []

    def __call__(self, qkv: Tensor, probability: float) -> Tensor:
        _, _, heads, size = qkv.shape
        if not self.indices:
            self.indices = self._index(heads)
        *inputs, outputs = self.indices
        query, key, value = (F.embedding(index, qkv.reshape(-1, size)) for index in inputs)
        scores = (query * query.shape[-1] ** -0.5) @ key.mT + self.bias
        weights = dropout(scores.softmax(-1).to(value.dtype), probability)
        if self.queries is not None:
            self.weights.append(weights := weights * self.queries[:, None, :, None])
        return F.embedding(outputs, (weights @ value).reshape(-1, size))

    def _index(self, heads: int) -> list[Tensor]:
        """Return [B, heads, S] for query, key and value, and [tokens, heads] for the context.

        With these, one gather both pads and transposes, and onnxruntime copies half as much.
        """
        head, width = torch.arange(heads, device=self.rows.device), self.rows.shape[1]
        inputs = [(self.rows[:, None] * 3 + part) * heads + head[:, None] for part in range(3)]
        sequences, positions = self.places[:, None] // width, self.places[:, None] % width
        return [*inputs, (sequences * heads + head) * width + positions]


class FlashAttention:
    """Torch's variable-length flash operator. Its public wrapper, `varlen_attn`, has no dropout."""

    def __init__(self, segments: Segments) -> None:
        self.offsets, self.longest = segments.offsets, segments.longest

    def __call__(self, qkv: Tensor, probability: float) -> Tensor:
        return torch.ops.aten._flash_attention_forward(
            *qkv.unbind(1),
            cum_seq_q=self.offsets,
            cum_seq_k=self.offsets,
            max_q=self.longest,
            max_k=self.longest,
            dropout_p=probability,
            is_causal=False,
            return_debug_mask=False,
        )[0]


class GroupedAttention:
    """Attention in batches of segments that have one length when padded to a multiple of `STEP`.

    One gather brings the whole pack into the order [group, 3, segments, heads, length], so that
    the matrix products need no further copy.
    """

    STEP = 8

    def __init__(self, segments: Segments, heads: int) -> None:
        device = segments.offsets.device
        lengths, starts = segments.lengths, starts_of(segments.lengths)
        widths = -(-lengths // self.STEP) * self.STEP
        head = np.arange(heads)[:, None]
        self.masks: list[Tensor] = []  # [segments, 1, 1, width] each, true for real keys
        inputs, outputs = [], []
        for width in np.unique(widths[widths > 0]):
            members = widths == width
            real = (np.arange(width) < lengths[members, None])[:, None]
            rows = starts[members, None, None] + np.arange(width)
            self.masks.append(torch.from_numpy(real[:, None]).to(device, non_blocking=True))
            inputs += [np.where(real, (rows * 3 + part) * heads + head, -1) for part in range(3)]
            outputs.append(np.where(real, rows * heads + head, -1))
        self.sizes = [index.size for index in inputs]
        self.inputs, self.outputs = _PaddingMap(inputs, device), _PaddingMap(outputs, device)

    @torch.compiler.disable  # the groups' shapes change with every pack
    def __call__(self, qkv: Tensor, probability: float) -> Tensor:
        tokens, _, heads, size = qkv.shape
        padded = _LinearMap.apply(qkv.reshape(-1, size), self.inputs.pad, self.inputs.unpad)
        parts = padded.split(self.sizes)
        contexts = []
        for group, mask in enumerate(self.masks):
            shape = (len(mask), heads, -1, size)
            query, key, value = (part.view(shape) for part in parts[3 * group : 3 * group + 3])
            contexts.append(_attend(query, key, value, mask, probability).reshape(-1, size))
        context = _LinearMap.apply(torch.cat(contexts), self.outputs.unpad, self.outputs.pad)
        return context.view(tokens, heads, size)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, probability: float) -> Tensor:
    if not query.is_cpu:
        return F.scaled_dot_product_attention(query, key, value, mask, probability)
    # On a CPU, SDPA's fused kernel has no dropout, and is slower than this on short sequences.
    bias = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    scores = torch.add(bias, query @ key.mT, alpha=query.shape[-1] ** -0.5)
    return dropout(scores.softmax(-1), probability) @ value


class _PaddingMap:
    """A map of rows to places in a padded layout. `pad` and `unpad` are each other's gradient.

    `places` lists the row that each place holds, with -1 for padding. Every row has one place, so
    both directions are gathers, where autograd's own gradient would be a slower scatter-add.
    """

    def __init__(self, places: list[np.ndarray], device: torch.device) -> None:
        rows = np.concatenate([index.ravel() for index in places])
        real = np.flatnonzero(rows >= 0)
        inverse = np.empty_like(real)
        inverse[rows[real]] = real
        self.rows, self.inverse, self.padding = (
            torch.from_numpy(index).to(device, non_blocking=True)
            for index in (rows.clip(min=0), inverse, np.flatnonzero(rows < 0))
        )

    def pad(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.rows).index_fill_(0, self.padding, 0)

    def unpad(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.inverse)


class _LinearMap(torch.autograd.Function):
    """A linear function whose gradient is computed by its `transpose`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, function: Callable, transpose: Callable) -> Tensor:
        ctx.transpose = transpose
        return function(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient.contiguous()), None, None
