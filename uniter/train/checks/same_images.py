"""Finding the images of one set of rows among those of another, in any stores."""

from contextlib import suppress
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.data.store.union import StoreUnion
from uniter.errors import UniterError
from uniter.train.checks.agreement import agreement

# What two extractions of one photo reach on other hardware or in other precision.
SAME_IOU, SAME_COSINE = 0.9, 0.98
QUICK_NAMESAKES = 32


def same_images(
    store: StoreUnion, rows: np.ndarray, among: StoreUnion, is_wanted: np.ndarray, quick: bool
) -> np.ndarray:
    """[2, pairs]: each wanted row of `among` that shows the image of one of `rows`, after that row.

    Of `rows` with identical features, the first stands for all. Two images are the same if their
    features are identical, as they are for one key of one store, or, unless `quick`, their photos.
    Between stores, a name alone proves nothing, since many data sets number their files: the
    regions must nearly agree too.
    """
    pairs = [np.zeros((2, 0), np.int64)]
    ours, theirs = (zip(union.stores, union.starts, strict=True) for union in (store, among))
    for (one, start), (other, other_start) in product(ours, theirs):
        own = rows[(rows >= start) & (rows < start + len(one))] - start
        wanted = is_wanted[other_start : other_start + len(other)]
        found = [_identical(one.checksums["features"], own, other.checksums["features"], wanted)]
        if not quick:
            found.append(_identical(one.identities, own, other.identities, wanted))
        if one.folder != other.folder:
            found.append(_namesakes(one, np.setdiff1d(own, found[0][0]), other, wanted, quick))
        pairs += [each + np.array([[start], [other_start]]) for each in found]
    return np.hstack(pairs)


def first_copies(store: StoreUnion, rows: np.ndarray) -> np.ndarray:
    """For each of the ascending `rows`, the first of them with identical features."""
    firsts = rows.copy()
    for each, start in zip(store.stores, store.starts, strict=True):
        is_own = (rows >= start) & (rows < start + len(each))
        sums = each.checksums["features"][rows[is_own] - start]
        _, places, inverse = np.unique(sums, return_index=True, return_inverse=True)
        firsts[is_own] = rows[is_own][places[inverse]]
    return firsts


def _identical(
    checksums: np.ndarray, rows: np.ndarray, among: np.ndarray, is_wanted: np.ndarray
) -> np.ndarray:
    return _pairs(rows, pc.index_in(among, pa.array(checksums[rows])), is_wanted)


def _namesakes(
    store: FeatureStore, rows: np.ndarray, among: FeatureStore, is_wanted: np.ndarray, quick: bool
) -> np.ndarray:
    """A quick check knows only equal keys, and reads the regions of a few."""
    keys = store.keys.take(rows).combine_chunks()
    pairs = _pairs(rows, pc.index_in(among.keys, keys), is_wanted)
    if quick:
        pairs = pairs[:, :: max(pairs.shape[1] // QUICK_NAMESAKES, 1)]
    else:
        with suppress(UniterError):  # the names of two data sets may well be ambiguous together
            others = match_keys(keys, among.keys, any_folder=True)
            pairs = np.stack([rows, others])[:, (others >= 0) & is_wanted[others]]
    return pairs[:, [_nearly_agree(store, a, among, b) for a, b in pairs.T.tolist()]]


def _pairs(rows: np.ndarray, places: pa.Array, is_wanted: np.ndarray) -> np.ndarray:
    others = np.flatnonzero(np.asarray(places.is_valid()) & is_wanted)
    return np.stack([rows[places.take(others).to_numpy()], others])


def _nearly_agree(store: FeatureStore, row: int, other: FeatureStore, other_row: int) -> bool:
    # From the side with fewer regions, because the stores may keep different numbers.
    if store.counts[row] > other.counts[other_row]:
        return _nearly_agree(other, other_row, store, row)
    found = agreement(store, row, other, other_row)
    if not len(found.cosines):
        return False
    return bool(np.median(found.overlaps) >= SAME_IOU and np.median(found.cosines) >= SAME_COSINE)
