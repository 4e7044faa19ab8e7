"""Conversion between the padded tensors of a model's `forward` and a packed batch."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from uniter.batch import Layout, PackedBatch, packed_rows, to_device
from uniter.errors import UniterError
from uniter.model.config import UniterConfig


@dataclass(frozen=True)
class Padding:
    """The `mask` of real positions in a padded tensor [B, L, ...], and their `rows` in the pack."""

    mask: Tensor
    rows: Tensor

    def unpack(self, states: Tensor) -> Tensor:
        """Map [tokens, H] to [B, L, H], with zeros at padding."""
        result = states.new_zeros(*self.mask.shape, states.shape[1])
        result[self.mask] = states[self.rows]
        return result


@dataclass(frozen=True)
class PaddedInputs:
    """A packed batch, and the padding that its text and its regions came with."""

    batch: PackedBatch
    text: Padding
    regions: Padding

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
    ) -> Self:
        """Check and pack the arguments of `UniterModel.forward`."""
        if input_ids is None:
            if region_features is None:
                raise UniterError("Give input_ids, region_features or both.")
            input_ids = region_features.new_zeros((len(region_features), 0), dtype=torch.long)
        if region_features is None:
            region_features = input_ids.new_zeros((len(input_ids), 0, config.feature_size)).float()
            region_boxes = region_features[..., :4]
        check_shape("input_ids", input_ids, ("batch", "tokens"))
        check_shape("region_features", region_features, (len(input_ids), "n", config.feature_size))
        slots = region_features[..., 0].detach()
        region_boxes = check_shape("region_boxes", region_boxes, (*slots.shape, 4))
        is_text = _or_default("attention_mask", attention_mask, input_ids, 1).bool()
        is_region = _or_default("region_mask", region_mask, slots, 1).bool()

        text_lengths, region_counts = (m.sum(1).cpu().numpy() for m in (is_text, is_region))
        if not (text_lengths + region_counts).all():
            raise UniterError("The masks leave an example with no token and no region.")
        layout = Layout.of(text_lengths, region_counts)
        batch = PackedBatch(
            to_device(layout, slots.device),
            _unpad(input_ids, is_text),
            _unpad(_or_default("token_type_ids", token_type_ids, input_ids, 0), is_text),
            _unpad(region_features, is_region),
            _unpad(region_boxes, is_region),
            _unpad(_or_default("region_type_ids", region_type_ids, slots, 1), is_region),
            _unpad(_or_default("masked_regions", masked_regions, slots, 0), is_region).bool(),
        )
        _check_values(batch, config)
        text_rows, region_rows = (
            torch.from_numpy(rows).to(slots.device)
            for rows in packed_rows(text_lengths, region_counts)
        )
        return cls(batch, Padding(is_text, text_rows), Padding(is_region, region_rows))


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int | str, ...]) -> Tensor:
    """Return the tensor if it has this shape, in which a size that is a word may be anything."""
    if tensor is not None and tensor.ndim == len(shape):
        sizes = zip(tensor.shape, shape, strict=True)
        if all(size == wanted or isinstance(wanted, str) for size, wanted in sizes):
            return tensor
    problem = "is missing" if tensor is None else f"has the shape {list(tensor.shape)}"
    raise UniterError(f"{name} {problem}, and this model needs [{', '.join(map(str, shape))}].")


def _or_default(name: str, tensor: Tensor | None, like: Tensor, default: int) -> Tensor:
    if tensor is None:
        return torch.full_like(like, default, dtype=torch.long)
    return check_shape(name, tensor, like.shape)


def _unpad(values: Tensor, mask: Tensor) -> Tensor:
    """Return the real rows, or one row of zeros: a pack has no empty tensors."""
    real = values[mask]
    return real if len(real) else real.new_zeros(1, *real.shape[1:])


def _check_values(batch: PackedBatch, config: UniterConfig) -> None:
    if (length := batch.layout.capacity.longest_text) > config.max_position_embeddings:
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
