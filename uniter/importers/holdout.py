"""Moves a fraction of the training examples to validation, with no photo on both sides.

Names are the nodes of a graph. Two are joined if they may be one photo, or share an example. Each
connected group of examples goes to one side, by a hash of the first name that the table has for it,
so the choice holds when the table grows.
"""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from scipy.sparse import coo_array, csgraph, csr_array

from uniter.data.image_keys import index_in, link_spellings, match_keys
from uniter.data.store import FeatureStore

logger = logging.getLogger(__name__)

BETWEEN = "between"  # the split of a pair with a photo from each side


def hold_out(
    images: pa.ChunkedArray, splits: pa.ChunkedArray, fraction: float, store: FeatureStore | None
) -> pa.ChunkedArray:
    """Return the examples' new splits. A `store` shows which photos are copies of each other."""
    is_training = np.asarray(pc.equal(splits, "train"))
    moved, between = np.zeros((2, len(splits)), bool)
    if is_training.any():
        sides = _choose_sides(images.filter(is_training), fraction, store)
        moved[is_training], between[is_training] = sides
    if not moved.any():
        logger.warning("--holdout %s moves no training image to val.", fraction)
    if between.any():
        message = "%s examples have a photo of train and one of val, and so get the split %r."
        logger.warning(message, f"{between.sum():,}", BETWEEN)
    return pc.if_else(moved, "val", pc.if_else(between, BETWEEN, splits))


def _choose_sides(
    images: pa.ChunkedArray, fraction: float, store: FeatureStore | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks [examples] of those for validation, and of those for neither side."""
    written = pc.list_flatten(images)
    names = pc.unique(written)
    links = [link_spellings(names), *([_link_copies(names, store)] if store else [])]
    # A photo goes by its first name, and a group by its first photo.
    photo_of = _first_connected(_graph(np.hstack(links), len(names)))
    photos = photo_of[index_in(written, names)]
    counts = np.asarray(pc.list_value_length(images))
    starts = counts.cumsum() - counts
    graph = _graph(np.stack([photos[starts].repeat(counts), photos]), len(names))
    group_of = _first_connected(graph)

    hashes = map(xxhash.xxh3_64_intdigest, names.cast(pa.binary()).to_pylist())
    is_held = (np.fromiter(hashes, np.uint64) < fraction * 2**64)[group_of]
    groups = group_of[photos[starts]]
    is_large = np.bincount(groups) > fraction * len(images)
    # Pairs can join most photos into one group, which would be more than the whole holdout.
    for group in np.flatnonzero(is_large & (graph.nnz > 0)):
        order = csgraph.breadth_first_order(graph, group, False, return_predecessors=False)
        ranks = np.zeros(len(names), np.int64)
        ranks[order] = np.arange(len(order))
        firsts, lasts = (
            f.reduceat(ranks[photos], starts)[groups == group] for f in (np.minimum, np.maximum)
        )
        # A group that cannot be cut goes by its hash, unless that could leave little to train on.
        if (cut := _find_cut(firsts, lasts, fraction)) or (groups == group).mean() > 0.5:
            is_held[order] = np.arange(len(order)) < cut
    moved = np.logical_and.reduceat(is_held[photos], starts)
    return moved, np.logical_or.reduceat(is_held[photos], starts) & ~moved


def _find_cut(firsts: np.ndarray, lasts: np.ndarray, fraction: float) -> int:
    """Return how many of a group's photos to hold out, or 0 if no cut leaves two sides.

    Args:
        firsts, lasts: [examples], the lowest and the highest rank among each one's photos.
    """
    held = np.bincount(lasts).cumsum()
    trained = len(firsts) - np.bincount(firsts, minlength=len(held)).cumsum()
    if not len(cuts := np.flatnonzero((held > 0) & (trained > 0))):
        return 0
    shares = held[cuts] / (held + trained)[cuts]
    return int(cuts[np.abs(shares - fraction).argmin()]) + 1


def _link_copies(names: pa.Array, store: FeatureStore) -> np.ndarray:
    """Return [2, pairs], the places of names of identical photos or identical features."""
    rows = match_keys(names, store.keys, any_folder=True)
    matched = np.flatnonzero(rows >= 0)
    links = []
    for contents in store.checksums["features"], store.identities:
        _, firsts, copy_of = np.unique(
            contents[rows[matched]], return_index=True, return_inverse=True
        )
        links.append(np.stack([matched, matched[firsts[copy_of]]]))
    return np.hstack(links)


def _graph(links: np.ndarray, size: int) -> csr_array:
    links = links[:, links[0] != links[1]]
    return coo_array((np.ones(links.shape[1], bool), tuple(links)), (size, size)).tocsr()


def _first_connected(graph: csr_array) -> np.ndarray:
    """Return [nodes], the lowest node to which each is connected."""
    _, labels = csgraph.connected_components(graph, directed=False)
    return np.unique(labels, return_index=True)[1][labels]
