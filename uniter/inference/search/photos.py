"""Finding the photos that fit a text."""

from functools import cached_property
from typing import Any

import numpy as np

from uniter.data.store import FeatureStore
from uniter.data.store.format import MANIFEST, finished_shards
from uniter.errors import UniterError
from uniter.inference.search.folder_features import FolderFeatures
from uniter.inference.search.listing import list_photos
from uniter.inference.search.search import Search, check_size, is_text


class PhotoSearch(Search):
    """`PhotoSearch(model, "photos/")("a dog on a beach").hits`. A feature store will do too.

    A hit has `score` and `image`: a path within the folder, or a key of the store.
    """

    kind = "photos"

    def _check_collection(self) -> None:
        if not self.collection.is_dir():
            raise UniterError(
                f"{self.collection} is not a folder. Give a folder of photos, or a feature store, "
                "which `uniter extract` also makes from zips and tar shards."
            )

    def _read(self) -> tuple[np.ndarray, list[str]]:
        is_store = (self.collection / MANIFEST).exists() and finished_shards(self.collection)
        left_out = self._read_store() if is_store else self._read_folder()
        if not len(self._store_rows):
            return np.zeros(0, np.uint64), left_out
        sums = self._store.checksums
        return (sums["features"] ^ sums["boxes"])[self._store_rows], left_out

    def _read_store(self) -> list[str]:
        store = self._store = FeatureStore(self.collection)
        check_size(len(store), self.collection)
        manifest = store.manifest
        self._finder.check(f"{store.folder} holds", manifest)
        self._store_rows: np.ndarray = np.arange(len(store))
        self._name = lambda item: store.keys[item].as_py()
        return []

    def _read_folder(self) -> list[str]:
        listing = list_photos(self.collection, skip=self.index.folder)
        rows, store = self._features.update(listing) if listing.paths else (np.zeros(0), None)
        readable = np.flatnonzero(rows >= 0)
        if store:
            self._store = store
        self._store_rows = rows[readable]
        self._name = lambda item: listing.name(readable[item])
        return listing.left_out()

    @cached_property
    def _features(self) -> FolderFeatures:
        return FolderFeatures(self.index, self._finder)

    def _query(self, query: Any) -> dict[str, Any]:
        if not is_text(query):
            raise UniterError(f"Cannot search for {query!r}. Give one text, in UTF-8, with words.")
        return {"text": query}

    def _side(self, items: np.ndarray) -> dict[str, Any]:
        return {"images": list(map(self._store.finite_regions, self._store_rows[items].tolist()))}

    def _hit(self, item: int) -> dict[str, Any]:
        return {"image": self._name(item)}
