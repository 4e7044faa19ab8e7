"""The packed batch: sequences of `[CLS] text [SEP] regions` laid end to end, without padding.

Only the pack as a whole is padded, up to a `Capacity`, so that every training batch has the same
shapes. Lengths are known on the host, so nothing here waits for a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class Capacity(NamedTuple):
    """The sizes of a pack's tensors. `tokens` counts text and regions together."""

    tokens: int
    text: int
    regions: int
    sequences: int
    longest_text: int
    longest_regions: int

    @classmethod
    def holding(cls, text_lengths: np.ndarray, region_counts: np.ndarray) -> Self:
        """Return the smallest capacity that holds these sequences and leaves no tensor empty."""
        text, regions = text_lengths.sum(), region_counts.sum()
        longest = text_lengths.max(initial=0), region_counts.max(initial=0)
        sizes = (text + regions, text, regions, len(text_lengths), *longest)
        return cls(*(max(int(size), 1) for size in sizes))


@dataclass(frozen=True)
class Segments:
    """The runs of rows that attend to each other: the sequences, then the pack's padding.

    Attributes:
        offsets: [segments + 1] int32, where each run starts. Runs may be empty.
        lengths: [segments]. Like `real` it is on the host, where a CUDA graph cannot see it.
        longest: a bound on the lengths, fixed by the capacity.
        real: how many of the runs are not the pack's padding.
    """

    offsets: Tensor
    lengths: np.ndarray = field(compare=False)
    longest: int
    real: int = field(compare=False)

    def trimmed(self, multiple: int) -> Self:
        """Drop the padding, except what rounds the rows up to a multiple of `multiple`."""
        rows = -(-self.lengths[: self.real].sum() // multiple) * multiple
        lengths = np.diff(np.cumsum(self.lengths).clip(max=rows), prepend=0)
        return replace(self, offsets=self.offsets.clamp(max=rows), lengths=lengths)


@dataclass(frozen=True)
class Layout:
    """The place of each sequence in a pack. Unused sequence slots have length 0.

    Attributes:
        starts, text_lengths, region_counts: [sequences]. A sequence's CLS is at its start.
        position_ids: [text].
        source: [tokens], each row's index in the text followed by the regions.
        apart: segments under which text and regions do not attend to each other.
    """

    capacity: Capacity
    starts: Tensor
    text_lengths: Tensor
    region_counts: Tensor
    position_ids: Tensor
    source: Tensor
    segments: Segments
    apart: Segments

    @classmethod
    def of(
        cls, text_lengths: np.ndarray, region_counts: np.ndarray, capacity: Capacity | None = None
    ) -> Self:
        capacity = capacity or Capacity.holding(text_lengths, region_counts)
        lengths = text_lengths + region_counts
        text_rows, region_rows = packed_rows(text_lengths, region_counts)
        halves = np.stack([text_lengths, region_counts], axis=1).ravel()
        source = np.zeros(capacity.tokens, np.int64)
        source[text_rows] = np.arange(len(text_rows))
        source[region_rows] = np.arange(len(region_rows)) + capacity.text
        return cls(
            capacity,
            starts=padded(starts_of(lengths), capacity.sequences),
            text_lengths=padded(text_lengths, capacity.sequences),
            region_counts=padded(region_counts, capacity.sequences),
            position_ids=padded(ranges(np.zeros_like(lengths), text_lengths), capacity.text),
            source=torch.from_numpy(source),
            segments=_segments(lengths, capacity.sequences, capacity),
            apart=_segments(halves, 2 * capacity.sequences, capacity),
        )

    def text(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Gather the text [sequences, longest_text, H] from [tokens, H], with its mask."""
        return _spans(states, self.starts, self.text_lengths, self.capacity.longest_text)

    def sequences(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Gather whole sequences [sequences, longest, H] from [tokens, H], with their mask."""
        lengths = self.text_lengths + self.region_counts
        return _spans(states, self.starts, lengths, self.segments.longest)

    def regions(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Gather the regions [sequences, longest_regions, H] from [tokens, H], with their mask."""
        starts = self.starts + self.text_lengths
        return _spans(states, starts, self.region_counts, self.capacity.longest_regions)


@dataclass(frozen=True)
class Vectors:
    """Sequences of ready vectors [B, T, d], and the mask [B, T] of their real steps."""

    values: Tensor
    mask: Tensor

    @classmethod
    def of(cls, inputs: Tensor | tuple[Tensor, Tensor]) -> Self:
        """Wrap single vectors [B, d], unpadded sequences [B, T, d], or values and a mask."""
        if not isinstance(inputs, Tensor):
            return cls(inputs[0], inputs[1].bool())
        values = inputs[:, None] if inputs.ndim == 2 else inputs
        return cls(values, values.new_ones(values.shape[:2], dtype=torch.bool))


@dataclass(frozen=True)
class PackedBatch:
    """The encoder's input.

    Attributes:
        input_ids, token_type_ids: [text].
        region_features: [regions, feature_size], with masked regions still in place.
        region_boxes: [regions, 4], normalised x1, y1, x2, y2.
        region_type_ids, masked_regions: [regions].
        vectors: a fusion's further inputs by name, with a row for each sequence.
        inputs_embeds: [text, H], if a caller gives word embeddings in place of the ids.
    """

    layout: Layout
    input_ids: Tensor
    token_type_ids: Tensor
    region_features: Tensor
    region_boxes: Tensor
    region_type_ids: Tensor
    masked_regions: Tensor
    vectors: dict[str, Vectors] = field(default_factory=dict)
    inputs_embeds: Tensor | None = None


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each of these runs starts when they are laid end to end."""
    return np.cumsum(lengths) - lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + length)` for each pair."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def packed_rows(
    text_lengths: np.ndarray, region_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of the pack that each text token, and each region, goes to."""
    starts = starts_of(text_lengths + region_counts)
    return ranges(starts, text_lengths), ranges(starts + text_lengths, region_counts)


def padded(values: np.ndarray, rows: int) -> Tensor:
    """Return `values` followed by zeros, up to `rows` rows."""
    result = np.zeros((rows, *values.shape[1:]), values.dtype)
    result[: len(values)] = values
    return torch.from_numpy(result)


def map_tensors[T](function: Callable[[Tensor], Tensor], value: T) -> T:
    """Apply `function` to each tensor in nested dataclasses, lists and dicts."""

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            return function(item)
        if isinstance(item, list):
            return [visit(child) for child in item]
        if isinstance(item, dict):
            return {key: visit(child) for key, child in item.items()}
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{f.name: visit(getattr(item, f.name)) for f in fields(item)})
        return item

    return visit(value)


def tensors_of(value: Any) -> list[Tensor]:
    """Return the tensors that `map_tensors` visits, in its order."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, value)
    return tensors


def to_device[T](value: T, device: torch.device | str) -> T:
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), value)


def _segments(lengths: np.ndarray, slots: int, capacity: Capacity) -> Segments:
    # Flash attention leaves rows outside every segment unwritten, and one NaN there would reach
    # the weights' gradients. So the padding is cut into segments too.
    longest = capacity.longest_text + capacity.longest_regions
    count = slots + -(-capacity.tokens // longest)
    padding_ends = lengths.sum() + longest * np.arange(1, count - len(lengths) + 1)
    offsets = np.concatenate([[0], np.cumsum(lengths), padding_ends]).clip(max=capacity.tokens)
    return Segments(torch.from_numpy(offsets).int(), np.diff(offsets), longest, len(lengths))


def _spans(states: Tensor, starts: Tensor, lengths: Tensor, width: int) -> tuple[Tensor, Tensor]:
    steps = torch.arange(width, device=states.device)
    # Masked places read on into the next sequence. Sending them all to one row would make the
    # backward pass queue on that row.
    rows = (starts[:, None] + steps) % states.shape[0]  # `len` would fix an exported size
    spans = states.index_select(0, rows.flatten()).unflatten(0, rows.shape)
    return spans, steps < lengths[:, None]
