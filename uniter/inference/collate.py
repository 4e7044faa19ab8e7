"""Splitting a model's inputs into examples for a data set, and padding examples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter.batch import Vectors, map_tensors
from uniter.errors import UniterError

MASKS = {"attention_mask": "input_ids", "region_mask": "region_features"}
NO_LABEL = -100


def split(inputs: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """Return `count` examples of arrays. One of several sequences keeps an axis for them."""

    def rows(values: Tensor) -> np.ndarray:
        return values.unflatten(0, (count, -1)).squeeze(1).numpy()

    examples: list[dict[str, Any]] = [{} for _ in range(count)]
    for name in [name for name in inputs if name != "vectors"]:
        for example, row in zip(examples, rows(inputs[name]), strict=True):
            example[name] = row
    for name, given in inputs.get("vectors", {}).items():
        vectors = Vectors.of(given)
        # Arrow cannot hold values and a mask in one list, so keep the real steps alone.
        for example, row, mask in zip(
            examples, rows(vectors.values), rows(vectors.mask), strict=True
        ):
            example.setdefault("vectors", {})[name] = row[..., np.atleast_2d(mask).any(0), :]
    return examples


def collate(examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Pad examples into tensors [B, ...], or [B, G, ...] if each has G sequences, as in NLVR2."""
    rows = list(map(_as_sequences, examples))
    if odd := next(filter(None, (row.keys() ^ rows[0].keys() for row in rows)), None):
        raise UniterError(f"Only some of the examples have {min(odd)}. Give it to all or none.")
    batch: dict[str, Any] = {}
    for name in rows[0]:
        column = [row[name] for row in rows]
        if isinstance(column[0], Vectors):
            pair = [_stack(name, [getattr(v, part) for v in column]) for part in ("values", "mask")]
            batch.setdefault("vectors", {})[name.removeprefix("vectors.")] = pair
        else:
            batch[name] = _stack(name, column)
    return {
        name: values if "label" in name else map_tensors(lambda tensor: tensor.squeeze(1), values)
        for name, values in batch.items()
    }


def _as_sequences(example: Mapping[str, Any]) -> dict[str, Any]:
    """Return tensors with their masks. All but labels get a first axis for the sequences."""
    row = {name: _tensor(name, values) for name, values in example.items() if name != "vectors"}
    ranks = {"input_ids": 2, "region_features": 3}
    has_axis = any(name in row and row[name].ndim == rank for name, rank in ranks.items())
    row = {name: t if has_axis or "label" in name else t[None] for name, t in row.items()}
    for mask, name in MASKS.items():
        if name in row:
            row.setdefault(mask, torch.ones(row[name].shape[:2], dtype=torch.long))
    result: dict[str, Any] = dict(row)
    for name, given in example.get("vectors", {}).items():
        if isinstance(given, list | tuple) and getattr(given[-1], "dtype", None) is torch.bool:
            result[f"vectors.{name}"] = Vectors(*given)  # as the processor gives them
        else:
            values = _tensor(name, given).float()
            result[f"vectors.{name}"] = Vectors.of(
                values if has_axis or values.ndim == 3 else values[None]
            )
    return result


def _tensor(name: str, values: Any) -> Tensor:
    try:
        tensor = values if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    except (TypeError, ValueError) as error:
        raise UniterError(
            f"An example's {name} is not an array of numbers. Convert it, or remove the column."
        ) from error
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def _stack(name: str, tensors: list[Tensor]) -> Tensor:
    if len({tensor.ndim for tensor in tensors}) > 1:
        raise UniterError(f"The examples' {name} differ in their number of axes.")
    shape = np.max([tensor.shape for tensor in tensors], axis=0)
    batch = tensors[0].new_full((len(tensors), *shape), NO_LABEL if name == "labels" else 0)
    for row, tensor in zip(batch, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return batch
