"""The feature store: WebDataset tar shards with an index each, and one manifest."""

from uniter.data.store.format import Manifest, Regions
from uniter.data.store.reader import FeatureStore
from uniter.data.store.writer import StoreWriter

__all__ = ["FeatureStore", "Manifest", "Regions", "StoreWriter"]
