"""Several feature stores of one detector, read as one."""

from collections.abc import Sequence

import numpy as np

from uniter.data.store.format import Manifest
from uniter.data.store.reader import FeatureStore
from uniter.errors import UniterError

NO_FEATURES = Manifest(detector={}, feature_size=0, num_classes=0)


class StoreUnion:
    """The rows of the first store, then those of the second, and so on.

    Attributes:
        manifest: that of a store without soft labels, if there is one.
        starts: each store's first row.
    """

    def __init__(self, stores: Sequence[FeatureStore]) -> None:
        if stores:
            check_same_detector(stores)
        self.stores = stores
        self.manifest = min(
            (store.manifest for store in stores), key=lambda m: m.num_classes, default=NO_FEATURES
        )
        self.counts = np.concatenate([np.zeros(0, np.int64), *(store.counts for store in stores)])
        self.starts = np.cumsum([0, *map(len, stores[:-1])])

    def __str__(self) -> str:
        return " and ".join(str(store.folder) for store in self.stores)

    def views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        owners = (np.searchsorted(self.starts, rows, side="right") - 1).astype(int)
        parts = [
            iter(store.views(name, rows[owners == i] - self.starts[i]))
            for i, store in enumerate(self.stores)
        ]
        return [next(parts[owner]) for owner in owners.tolist()]


def check_same_detector(stores: Sequence[FeatureStore]) -> None:
    richest = max(stores, key=lambda store: store.manifest.num_classes)
    for store in stores:
        ours, theirs = richest.manifest, store.manifest
        same = (ours.detector, ours.feature_size) == (theirs.detector, theirs.feature_size)
        if not same or theirs.num_classes not in (0, ours.num_classes):
            raise UniterError(
                f"{describe(richest)}, but {describe(store)}. Extract both with the same detector."
            )


def describe(store: FeatureStore) -> str:
    manifest = store.manifest
    return (
        f"{store.folder} holds features {manifest.feature_size} wide with "
        f"{manifest.num_classes} classes, from the detector {manifest.detector}"
    )
