"""The sequences of a step, and reading their features into a packed batch."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from uniter.batch import Capacity, Layout, PackedBatch, Vectors, packed_rows, padded, ranges
from uniter.data.corpus import Corpus, Text
from uniter.data.dataset import RegionStore
from uniter.data.store.format import DTYPES
from uniter.errors import UniterError


@dataclass(frozen=True)
class Sequences:
    """The encoder's inputs, each a text with its images, before any feature is read.

    Attributes:
        input_ids, token_type_ids: [text], end to end.
        examples: [sequences], whose text each has.
        text_lengths: [sequences].
        images, image_types: [sequences, images of each]. Images are rows of the store.
        masked_regions: [regions], end to end.
        vector_owners: [sequences, vectors], the example that gives each of the corpus's vectors.
        kept: [stored regions], false for those that the sequences leave out. None keeps all.
        is_scored: whether reading refuses values that are not finite. A training step need not
            pay for that, as its loss shows them.
    """

    corpus: Corpus
    input_ids: np.ndarray
    token_type_ids: np.ndarray
    examples: np.ndarray
    text_lengths: np.ndarray
    images: np.ndarray
    image_types: np.ndarray
    masked_regions: np.ndarray
    vector_owners: np.ndarray
    kept: np.ndarray | None = None
    is_scored: bool = False

    @classmethod
    def of(
        cls, corpus: Corpus, text: Text, images: np.ndarray, image_types: np.ndarray | int = 1
    ) -> Self:
        """Pair each text with its row of `images`. It keeps its example's ready vectors."""
        return cls(
            corpus,
            text.input_ids,
            text.token_type_ids,
            text.examples,
            text.lengths,
            images,
            np.broadcast_to(image_types, images.shape),
            masked_regions=np.zeros(corpus.store.counts[images].sum(), bool),
            vector_owners=text.examples[:, None].repeat(len(corpus.vectors), axis=1),
        )

    @property
    def store(self) -> RegionStore:
        return self.corpus.store

    @cached_property
    def _image_counts(self) -> np.ndarray:
        """Return [sequences, images of each], how many regions each image gives."""
        counts = self.store.counts[self.images]
        if self.kept is None:
            return counts
        return np.diff(_chosen_ends(self.kept, counts), prepend=0).reshape(counts.shape)

    @cached_property
    def region_counts(self) -> np.ndarray:
        return self._image_counts.sum(1)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.text_lengths + self.region_counts

    @property
    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return where each text token, and each region, would lie if all were in one pack."""
        return packed_rows(self.text_lengths, self.region_counts)

    def part(self, which: slice) -> Self:
        """Return a run of the sequences."""
        text = span(self.text_lengths, which)
        stored = span(self.store.counts[self.images].sum(1), which)
        return replace(
            self,
            input_ids=self.input_ids[text],
            token_type_ids=self.token_type_ids[text],
            examples=self.examples[which],
            text_lengths=self.text_lengths[which],
            images=self.images[which],
            image_types=self.image_types[which],
            masked_regions=self.masked_regions[span(self.region_counts, which)],
            vector_owners=self.vector_owners[which],
            kept=None if self.kept is None else self.kept[stored],
        )

    def thinned(self, share: float, rng: np.random.Generator) -> Self:
        """Keep a random share of each image's regions, rounded up. None may be masked yet."""
        counts = self.store.counts[self.images.ravel()]
        owners, places = np.arange(len(counts)).repeat(counts), ranges(0 * counts, counts)
        kept = np.empty(len(owners), bool)
        kept[np.argsort(owners + rng.random(len(owners)))] = places < share * counts[owners]
        return replace(self, kept=kept, masked_regions=np.zeros(kept.sum(), bool))

    def for_scoring(self) -> Self:
        return replace(self, is_scored=True)

    def names(self) -> list[dict[str, Any]]:
        """Return for each sequence the `id` of its text and the keys of its `images`."""
        ids = self.corpus.data.column("id", self.corpus.rows[self.examples]).to_pylist()
        return [
            {"id": name, "images": [self.store.key(image) for image in images]}
            for name, images in zip(ids, self.images.tolist(), strict=True)
        ]

    def read(self, capacity: Capacity) -> PackedBatch:
        """Read the features into one pack, padded to `capacity`."""
        text, regions = capacity.text, capacity.regions
        region_types = self.image_types.ravel().repeat(self._image_counts.ravel())
        return PackedBatch(
            Layout.of(self.text_lengths, self.region_counts, capacity),
            input_ids=padded(self.input_ids, text),
            token_type_ids=padded(self.token_type_ids, text),
            region_features=self._join("features", regions, self.kept),
            region_boxes=self._join("boxes", regions, self.kept),
            region_type_ids=padded(region_types, regions),
            masked_regions=padded(self.masked_regions, regions),
            vectors=self.read_vectors(capacity.sequences),
        )

    def read_vectors(self, rows: int) -> dict[str, Vectors]:
        columns = zip(self.corpus.vectors.items(), self.vector_owners.T, strict=True)
        return {name: column.take(owners, rows) for (name, column), owners in columns}

    def read_masked(self, name: str, rows: int) -> Tensor:
        """Return [rows, ...]: the store's array `name` for the masked regions, then zeros."""
        if self.kept is None:
            return self._join(name, rows, self.masked_regions)
        which = self.kept.copy()
        which[self.kept] = self.masked_regions
        return self._join(name, rows, which)

    def views(self, name: str) -> list[np.ndarray]:
        """Return the store's array `name` for each image of each sequence, with all its regions."""
        images = self.images.ravel()
        views = self.store.views(name, images)
        if self.is_scored:
            is_checked = self.corpus.finite_images[name]
            for i in np.flatnonzero(~is_checked[images]).tolist():
                if not (is_checked[images[i]] or _is_finite(views[i])):
                    raise UniterError(
                        f"The image {self.store.key(images[i])!r} in {self.store} has {name} "
                        "that are NaN or infinite. Extract or import it into a new store. "
                        "`uniter check STORE` finds all such images."
                    )
                is_checked[images[i]] = True
        return views

    def _join(self, name: str, rows: int, which: np.ndarray | None) -> Tensor:
        """Return [rows, ...]: the store's array `name` for `which` regions, or all, then zeros."""
        joined = _allocate(self.store.manifest.shapes(rows)[name], np.dtype(DTYPES[name]))
        array, views, filled = joined.numpy(), self.views(name), 0
        if which is not None:
            counts = self.store.counts[self.images.ravel()]
            places = ranges(0 * counts, counts)[which]
            for view, end in zip(views, _chosen_ends(which, counts).tolist(), strict=True):
                # In any other mode, NumPy would copy the rows twice.
                view.take(places[filled:end], axis=0, out=array[filled:end], mode="clip")
                filled = end
        elif views:
            filled = sum(map(len, views))
            np.concatenate(views, out=array[:filled])
        array[filled:] = 0
        return joined


def _chosen_ends(which: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return [images], how many regions `which` has chosen by the end of each image's `counts`."""
    return np.r_[0, which.cumsum()][counts.cumsum()]


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype != np.float16:
        return bool(np.isfinite(values).all())
    exponent = 0x7C00  # NumPy is slow at float16, and quick at its bits
    return bool((values.view(np.uint16) & exponent).max(initial=0) < exponent)


def span(counts: np.ndarray, which: slice) -> slice:
    """Return where the items of the sequences `which` lie, if sequence i has `counts[i]`."""
    return slice(counts[: which.start].sum(), counts[: which.stop].sum())


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """Allocate from a pool: `malloc` maps a large block afresh, and page faults are slow."""
    if torch.cuda.is_initialized():
        # Page-locked from the start, so that the way to a GPU takes no second copy.
        return torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
    buffer = pa.allocate_buffer(prod(shape) * dtype.itemsize)
    return torch.from_numpy(np.ndarray(shape, dtype, buffer))
