"""The padded tensors that the models' `forward` takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter.data.sequences import Sequences


def text_inputs(ids: np.ndarray, lengths: np.ndarray) -> dict[str, Tensor]:
    """From sequences laid end to end."""
    ids = ids.astype(np.int64)
    return {"input_ids": _pad([ids], lengths), "attention_mask": _mask(lengths)}


def region_inputs(
    features: Sequence[np.ndarray], boxes: Sequence[np.ndarray], counts: np.ndarray
) -> dict[str, Tensor]:
    """From each image's arrays. A sequence has `counts` regions, of one image or several."""
    return {
        "region_features": _pad(features, counts),
        "region_boxes": _pad(boxes, counts),
        "region_mask": _mask(counts),
    }


def sequence_inputs(sequences: Sequences) -> dict[str, Any]:
    """From the sequences that a task builds."""
    inputs: dict[str, Any] = {}
    if len(images := sequences.images.ravel()):
        store, lengths, counts = sequences.store, sequences.text_lengths, sequences.region_counts
        region_types = sequences.image_types.ravel().repeat(store.counts[images])
        inputs |= text_inputs(sequences.input_ids, lengths)
        features, boxes = map(sequences.for_scoring().views, ("features", "boxes"))
        inputs |= region_inputs(features, boxes, counts)
        inputs["token_type_ids"] = _pad([sequences.token_type_ids], lengths)
        inputs["region_type_ids"] = _pad([region_types], counts)
    if vectors := sequences.read_vectors(len(sequences.lengths)):
        inputs["vectors"] = {name: [each.values, each.mask] for name, each in vectors.items()}
    return inputs


def _mask(lengths: np.ndarray) -> Tensor:
    return torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).long()


def _pad(parts: Sequence[np.ndarray], lengths: np.ndarray) -> Tensor:
    """[real, ...] in parts -> [sequences, longest, ...], with zeros at padding."""
    values, mask = np.concatenate(parts), _mask(lengths).bool().numpy()
    padded = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    padded[mask] = values
    return torch.from_numpy(padded)
