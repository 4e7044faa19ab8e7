"""Several feature stores of one detector, read as one."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from uniter.data.store.format import Manifest
from uniter.data.store.reader import FeatureStore
from uniter.errors import UniterError

NO_FEATURES = Manifest(detector={}, feature_size=0, num_classes=0)


class StoreUnion:
    """A `RegionStore` with the rows of the first store, then those of the second, and so on.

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

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.concatenate([store.sizes for store in self.stores])

    @cached_property
    def identities(self) -> np.ndarray:
        """Return [images], equal for copies of one photo."""
        return np.concatenate([store.identities for store in self.stores])

    def key(self, row: int) -> str:
        owner = int(self.starts.searchsorted(row, side="right")) - 1
        return self.stores[owner].keys[row - int(self.starts[owner])].as_py()

    def views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        owners = (np.searchsorted(self.starts, rows, side="right") - 1).astype(int)
        parts = [
            iter(store.views(name, rows[owners == i] - self.starts[i]))
            for i, store in enumerate(self.stores)
        ]
        return [next(parts[owner]) for owner in owners.tolist()]


def check_same_detector(stores: Sequence[FeatureStore]) -> FeatureStore:
    """Refuse stores of different detectors. Return one with soft labels, if any has them."""
    richest = max(stores, key=lambda store: store.manifest.num_classes)
    for store in stores:
        if not is_same_detector(richest.manifest, store.manifest):
            raise UniterError(
                f"{richest.folder} holds {describe_features(richest.manifest)}, but {store.folder} "
                f"holds {describe_features(store.manifest)}. Extract both with the same detector."
            )
    return richest


def is_same_detector(first: Manifest, second: Manifest, by_shape_only: bool = False) -> bool:
    """Tell whether two kinds of features mean the same. Either may lack the soft labels."""
    classes = {first.num_classes, second.num_classes} - {0}
    is_same_shape = first.feature_size == second.feature_size and len(classes) < 2
    return is_same_shape and (by_shape_only or first.detector == second.detector)


def describe_features(manifest: Manifest) -> str:
    classes = f" with {manifest.num_classes} classes" if manifest.num_classes else ""
    return f"features {manifest.feature_size} wide{classes}, from the detector {manifest.detector}"
