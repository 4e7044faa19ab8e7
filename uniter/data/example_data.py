"""The `Dataset` on disk: an example table, and the feature stores of its images."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from uniter.config import Url
from uniter.data.cache import LARGE, shared_arrays
from uniter.data.dataset import Arrays, Embedder, RequiredColumns
from uniter.data.examples import ExampleTable
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.data.store.format import checksum
from uniter.data.store.union import StoreUnion
from uniter.data.tokens import TextEncoder, Wordpieces
from uniter.errors import UniterError


class ExampleData(ExampleTable):
    """An example table with its stores. Without stores and a tokenizer, it has only ready vectors.

    Attributes:
        bad: rows that `uniter check` has found faults in, and goes on without.
    """

    bad = np.zeros(0, np.int64)

    def __init__(
        self,
        examples: Path | Url,
        features: Sequence[Path | Url],
        tokenizer: PreTrainedTokenizerBase | None,
        required: RequiredColumns | None = None,
    ) -> None:
        super().__init__(examples)
        self.required = required or RequiredColumns()
        self.embedders: dict[str, Embedder] = {}
        self.encoder = TextEncoder(tokenizer) if tokenizer else None
        limit = self.required.images if self.required.store_per_image else 1
        if len(features) > limit:
            raise UniterError(
                f"Give this task at most {limit} feature stores, not {len(features)}."
            )
        if lacking := [name for name in self.required.texts if name not in self.columns]:
            raise UniterError(
                f"{self} has no column {lacking[0]!r}, which this task needs. "
                "Import the examples in one of the task's formats."
            )
        self.store = StoreUnion([FeatureStore(folder) for folder in features])

    @cached_property
    def wordpieces(self) -> Wordpieces:
        assert self.encoder
        return self.encoder.encode_file(self.path, self.digest, self.required.texts)

    def cached(self, rows: np.ndarray, facts: object, build: Callable[[], Arrays]) -> Arrays:
        """Build the arrays of a large table once, for all ranks and later runs."""
        required, versions = self.required, [store.version for store in self.store.stores]
        sources = self.digest, versions, required.images, required.store_per_image
        is_large = len(rows) > 0 and max(len(rows), len(self.store.counts)) >= LARGE
        rows_hash = checksum(np.ascontiguousarray(rows, np.int64))
        return shared_arrays("examples", (sources, rows_hash, facts), build, is_large)

    def find_images(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, images of each], as rows of the store. Refuse images that it lacks."""
        images = self.match_images(rows)
        for slot, column in enumerate(images.T):
            folder = self.store.stores[slot if self.required.store_per_image else 0].folder
            is_missing = column < 0 if self.required.store_per_image else (images < 0).any(1)
            self.refuse(
                rows[is_missing],
                f"have no features in {folder}",
                "Extract the missing images into that store, or leave their examples out with "
                f"`uniter import ... --only-in {folder}`.",
                "missing-images",
            )
        return images

    def match_images(self, rows: np.ndarray) -> np.ndarray:
        """Return what `find_images` does, but with -1 for an image that its store lacks."""
        required, stores = self.required, self.store.stores
        names = self.column("images", rows)
        self.refuse(
            rows[np.asarray(pc.list_value_length(names)) != required.images],
            f"do not have the {required.images} image(s) that this task takes",
            "Import the examples in one of the task's formats.",
        )
        columns = []
        owners = range(len(stores)) if required.store_per_image else [0] * required.images
        for slot, owner in enumerate(owners):
            matches = match_keys(pc.list_element(names, slot), stores[owner].keys, self.image_names)
            columns.append(np.where(matches < 0, -1, matches + self.store.starts[owner]))
        return np.stack(columns, axis=1)
