"""Cutting a step's sequences into packs for all ranks, and reading their features.

A step's `usage` is [sequences, 5]: what each sequence takes of a pack's tokens, text, regions,
sequences and targets. A `limit` is [5], what one pack holds of each.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Self

import numpy as np
import torch
from torch import Tensor

from uniter.batch import Capacity, Layout, PackedBatch, padded, ranges, starts_of
from uniter.data.store import FeatureStore
from uniter.data.store.format import DTYPES

# Rows to spare in a pack, in standard deviations of what packs hold. A step that overflows is
# still right, but takes one more pack on each rank.
HEADROOM = 3.0
ALIGNMENT = 8


@dataclass(frozen=True)
class Sequences:
    """Sequences whose features are still on disk.

    Attributes:
        input_ids: [text], end to end.
        text_lengths, images, region_counts: [sequences]. Images are rows of the store.
        masked_regions: [regions], end to end.
    """

    input_ids: np.ndarray
    text_lengths: np.ndarray
    images: np.ndarray
    region_counts: np.ndarray
    masked_regions: np.ndarray

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.text_lengths + self.region_counts

    def usage(self, targets: np.ndarray) -> np.ndarray:
        columns = (
            self.lengths,
            self.text_lengths,
            self.region_counts,
            np.ones_like(targets),
            targets,
        )
        return np.stack(columns, axis=1)

    def part(self, which: slice) -> Self:
        return type(self)(
            self.input_ids[span(self.text_lengths, which)],
            self.text_lengths[which],
            self.images[which],
            self.region_counts[which],
            self.masked_regions[span(self.region_counts, which)],
        )

    def read(self, store: FeatureStore, capacity: Capacity | None) -> PackedBatch:
        """Without a capacity, the pack is just large enough."""
        layout = Layout.of(self.text_lengths, self.region_counts, capacity)
        text, regions = layout.capacity.text, layout.capacity.regions
        return PackedBatch(
            layout,
            input_ids=padded(self.input_ids, text),
            token_type_ids=torch.zeros(text, dtype=torch.long),
            region_features=_join(store, "features", store.views("features", self.images), regions),
            region_boxes=_join(store, "boxes", store.views("boxes", self.images), regions),
            region_type_ids=torch.ones(regions, dtype=torch.long),
            masked_regions=padded(self.masked_regions, regions),
        )

    def read_masked(self, store: FeatureStore, name: str, rows: int) -> Tensor:
        """[rows, ...]: the store's array `name` for the masked regions alone, then padding."""
        starts, views = starts_of(self.region_counts), store.views(name, self.images)
        chosen = np.flatnonzero(self.masked_regions)
        places = ranges(np.zeros_like(starts), self.region_counts)[chosen].tolist()
        owners = (np.searchsorted(starts, chosen, side="right") - 1).tolist()
        parts = [views[owner][i : i + 1] for owner, i in zip(owners, places, strict=True)]
        return _join(store, name, parts, rows)


def span(counts: np.ndarray, which: slice) -> slice:
    """The items of the sequences `which`, when sequence i has `counts[i]` of them."""
    return slice(counts[: which.start].sum(), counts[: which.stop].sum())


def cut(usage: np.ndarray, ranks: int, limit: np.ndarray, at_least: int = 1) -> np.ndarray:
    """Bounds [ranks * packs + 1] of the fewest packs per rank that stay within `limit`.

    Sequences keep their order, and packs get near-equal numbers of tokens. Some may be empty.
    """
    if (usage > limit).any():
        raise ValueError(f"One sequence takes {usage.max(0)}, more than a whole pack: {limit}")
    middles = np.cumsum(usage[:, 0]) - usage[:, 0] / 2
    total = usage.sum(0)
    for packs in count(max(at_least, int(np.ceil((total / limit / ranks).max())))):
        bounds = np.searchsorted(middles, np.linspace(0, total[0], ranks * packs + 1))
        if (_held(usage, bounds) <= limit).all():
            break
    return bounds


def token_limit(tokens: int) -> np.ndarray:
    return np.array([tokens, *[np.inf] * 4])


def fit_limit(steps: list[np.ndarray], ranks: int, max_tokens: int, one: np.ndarray) -> np.ndarray:
    """The least limit under which nearly every step like these takes the same number of packs.

    Args:
        steps: the usage of some sample steps.
        one: [5], the most that a single sequence can use.
    """
    loose = token_limit(max_tokens)
    packs = max((len(cut(usage, ranks, loose)) - 1) // ranks for usage in steps)
    fullest = np.array([_held(usage, cut(usage, ranks, loose, packs)).max(0) for usage in steps])
    needed = np.max([fullest.max(0), fullest.mean(0) + HEADROOM * fullest.std(0), one], axis=0)
    return np.minimum(np.ceil(needed / ALIGNMENT) * ALIGNMENT, loose).astype(np.int64)


def _held(usage: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """[packs, 5]"""
    return np.diff(np.pad(usage.cumsum(0), [(1, 0), (0, 0)])[bounds], axis=0)


def _join(store: FeatureStore, name: str, parts: list[np.ndarray], rows: int) -> Tensor:
    """Copy parts of the store's array `name` into one tensor, followed by zeros."""
    dtype = getattr(torch, np.dtype(DTYPES[name]).name)
    # Page-locked from the start, so that the way to a GPU takes no second copy.
    joined = torch.empty(
        store.manifest.shapes(rows)[name], dtype=dtype, pin_memory=torch.cuda.is_initialized()
    )
    array, filled = joined.numpy(), sum(map(len, parts))
    if parts:
        np.concatenate(parts, out=array[:filled])
    array[filled:] = 0
    return joined
