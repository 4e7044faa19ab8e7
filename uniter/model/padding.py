"""Conversion between the padded tensors of a model's `forward` and a packed batch.

`torch.export` traces this, so sizes are read with `shape`: `len` would fix them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uniter.batch import Capacity, Layout, PackedBatch, Segments, Vectors, to_device
from uniter.errors import UniterError
from uniter.model.config import UniterConfig

type NamedVectors = dict[str, Tensor | tuple[Tensor, Tensor]]
type LayerOutputs = dict[str, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Padding:
    """The `mask` [B, L] of real positions, and the `index` [B, L] of their rows in the pack."""

    mask: Tensor
    index: Tensor

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        """Number the real positions in order. Padding repeats a neighbour's number."""
        return cls(mask, (mask.flatten().long().cumsum(0) - 1).clamp(min=0).view(mask.shape))

    @property
    def rows(self) -> Tensor:
        return self.index[self.mask]

    @cached_property
    def places(self) -> Tensor:
        """Return the real positions' indices among all B * L."""
        return self.mask.flatten().nonzero()[:, 0]

    def pack(self, values: Tensor) -> Tensor:
        """Map [B, L, ...] to [real positions, ...]."""
        return values.flatten(0, 1).index_select(0, self.places)

    def unpack(self, states: Tensor) -> Tensor:
        """Map [tokens, H] to [B, L, H], with zeros at padding."""
        return torch.where(self.mask[..., None], states[self.index], 0)


@dataclass(frozen=True)
class PaddedSegments(Segments):
    """Segments given by masks, which the encoder runs with `PaddedAttention`. No `lengths` are set.

    Attributes:
        visible: [B, 1, S or 1, S], true where a position may attend to another.
        outputs: if not None, where the encoder's first pass leaves what its layers computed.
    """

    padding: Padding
    visible: Tensor
    outputs: LayerOutputs | None


@dataclass(frozen=True)
class PaddedInputs:
    """A packed batch, and the padding that its text, its regions and both together came with.

    Attributes:
        wanted: which of "hidden_states" and "attentions" the caller asked for.
    """

    batch: PackedBatch
    text: Padding
    regions: Padding
    joint: Padding
    wanted: tuple[str, ...]

    @classmethod
    def pack(
        cls,
        config: UniterConfig,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        region_features: Tensor | None = None,
        region_boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        region_type_ids: Tensor | None = None,
        masked_regions: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        vectors: NamedVectors | None = None,
    ) -> Self:
        """Check and pack the arguments of a model's `forward`."""
        if inputs_embeds is not None:
            if input_ids is not None:
                raise UniterError("Give input_ids or inputs_embeds, not both.")
            check_shape("inputs_embeds", inputs_embeds, ("batch", "tokens", config.hidden_size))
            input_ids = torch.zeros_like(inputs_embeds[..., 0], dtype=torch.long)
        if input_ids is None:
            if region_features is None:
                raise UniterError("Give input_ids, region_features or both.")
            input_ids = region_features.new_zeros((region_features.shape[0], 0), dtype=torch.long)
        count, length = check_shape("input_ids", input_ids, ("batch", "tokens")).shape
        if region_features is None:
            region_features = input_ids.new_zeros((count, 0, config.feature_size)).float()
            region_boxes = region_features[..., :4]
        check_shape("region_features", region_features, (count, "n", config.feature_size))
        slots = region_features[..., 0].detach()
        region_boxes = check_shape("region_boxes", region_boxes, (*slots.shape, 4))
        is_text = _or_default("attention_mask", attention_mask, input_ids, 1).bool()
        is_region = _or_default("region_mask", region_mask, slots, 1).bool()
        joint = Padding.of(torch.cat([is_text, is_region], dim=1))
        text = Padding(is_text, joint.index[:, :length])
        regions = Padding(is_region, joint.index[:, length:])

        flags = {"hidden_states": output_hidden_states, "attentions": output_attentions}
        wanted = tuple(
            name
            for name, flag in flags.items()
            if (getattr(config, f"output_{name}") if flag is None else flag)
        )
        if wanted or torch.compiler.is_exporting():
            layout = _padded_layout(text, regions, joint, {} if wanted else None)
        else:
            lengths = (mask.sum(1).cpu().numpy() for mask in (is_text, is_region))
            layout = to_device(Layout.of(*lengths), slots.device)
        batch = PackedBatch(
            layout,
            _unpad(input_ids, text),
            _unpad(_or_default("token_type_ids", token_type_ids, input_ids, 0), text),
            _unpad(region_features, regions),
            _unpad(region_boxes, regions),
            _unpad(_or_default("region_type_ids", region_type_ids, slots, 1), regions),
            _unpad(_or_default("masked_regions", masked_regions, slots, 0), regions).bool(),
            {name: Vectors.of(values) for name, values in (vectors or {}).items()},
            None if inputs_embeds is None else _unpad(inputs_embeds, text),
        )
        if not torch.compiler.is_exporting():
            _check_values(batch, config)
        return cls(batch, text, regions, joint, wanted)

    def layer_outputs(self) -> LayerOutputs:
        """Return the `wanted` outputs, once the encoder has run."""
        outputs = getattr(self.batch.layout.segments, "outputs", None) or {}
        return {name: outputs[name] for name in self.wanted if name in outputs}


def _padded_layout(
    text: Padding, regions: Padding, joint: Padding, outputs: LayerOutputs | None
) -> Layout:
    """Lay a pack out as `Layout.of` does, but with no look at the masks from the host."""
    text_lengths, region_counts = text.mask.sum(1), regions.mask.sum(1)
    lengths = text_lengths + region_counts
    starts = lengths.cumsum(0) - lengths
    positions = _unpad(text.index - starts[:, None], text)
    text_rows, region_rows = positions.shape[0], _unpad(regions.index, regions).shape[0]
    sources = [Padding.of(text.mask).index, Padding.of(regions.mask).index + text_rows]
    source = joint.pack(torch.cat(sources, dim=1))
    widths: list[Any] = [torch.sym_max(side.mask.shape[1], 1) for side in (text, regions)]
    capacity = Capacity(source.shape[0], text_rows, region_rows, lengths.shape[0], *widths)
    is_text = torch.arange(joint.mask.shape[1], device=starts.device) < text.mask.shape[1]
    keys = joint.mask[:, None, None]
    together, apart = (
        PaddedSegments(starts, np.empty(0), sum(widths), 0, joint, visible, outputs)
        for visible in (keys, keys & (is_text[:, None] == is_text))
    )
    return Layout(capacity, starts, text_lengths, region_counts, positions, source, together, apart)


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int | str, ...]) -> Tensor:
    """Return the tensor if it has this shape, in which a size that is a word may be anything."""
    if tensor is not None and tensor.ndim == len(shape):
        sizes = zip(tensor.shape, shape, strict=True)
        if all(isinstance(wanted, str) or size == wanted for size, wanted in sizes):
            return tensor
    problem = "is missing" if tensor is None else f"has the shape {list(tensor.shape)}"
    raise UniterError(f"{name} {problem}, and this model needs [{', '.join(map(str, shape))}].")


def _or_default(name: str, tensor: Tensor | None, like: Tensor, default: int) -> Tensor:
    if tensor is None:
        return torch.full_like(like, default, dtype=torch.long)
    return check_shape(name, tensor, like.shape)


def _unpad(values: Tensor, padding: Padding) -> Tensor:
    """Return the real rows. If there may be none, add one of zeros: a pack has no empty tensors."""
    real = padding.pack(values)
    if torch.compiler.is_exporting() or not len(real):
        return torch.cat([real, real.new_zeros(1, *real.shape[1:])])
    return real


def _check_values(batch: PackedBatch, config: UniterConfig) -> None:
    layout = batch.layout
    if not (layout.text_lengths + layout.region_counts).all():
        raise UniterError("The masks leave an example with no token and no region.")
    if (length := int(layout.text_lengths.max())) > config.max_position_embeddings:
        raise UniterError(
            f"A text has {length} tokens, and this model takes {config.max_position_embeddings}. "
            "Truncate it."
        )
    for name, ids, size in (
        ("input_ids", batch.input_ids, config.vocab_size),
        ("token_type_ids", batch.token_type_ids, config.type_vocab_size),
        ("region_type_ids", batch.region_type_ids, config.type_vocab_size),
    ):
        if ((ids < 0) | (ids >= size)).any():
            raise UniterError(f"{name} must lie between 0 and {size - 1} for this model.")
    # Detectors' boxes can stray a little past the image. Boxes in pixels go far past it.
    if (batch.region_boxes.abs() > 2).any():
        raise UniterError(
            "region_boxes must be normalised: divide x by the image's width and y by its height."
        )
