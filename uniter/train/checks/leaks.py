"""Finds evaluation images in the training data. docs/checking.md explains which are faults."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.data.example_data import ExampleData
from uniter.data.examples import canonical_split
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.data.store.union import StoreUnion
from uniter.errors import UniterError
from uniter.train.checks import Finding, Severity, flag_examples
from uniter.train.checks.stores import compare_regions
from uniter.train.config import DataSettings

MAX_STRAY_SHARE = 0.01  # of a split: public benchmarks have a few repeats that nobody meant
# What two extractions of one photo reach on other hardware or in other precision.
SAME_IOU, SAME_COSINE = 0.9, 0.98
QUICK_NAMESAKES = 32

SPLIT_BY_IMAGE = "Split by image, with `uniter import ... --holdout FRACTION` or `--split-file`."
EXCLUDE = (
    "`uniter check CONFIG --leaks DIR` lists them, for `uniter import ... --exclude FILE` to leave "
    "out of the training data."
)


class Split(NamedTuple):
    """Some rows of a data set. `images` is [rows, images of each], as rows of its store, or -1."""

    data_set: str
    name: str
    data: ExampleData
    rows: np.ndarray
    images: np.ndarray

    @classmethod
    def read(cls, data_set: str, data: ExampleData, names: Sequence[str]) -> Self:
        rows = data.rows(names)
        images = data.cached(rows, "images", lambda: {"": data.match_images(rows)})[""]
        return cls(data_set, " and ".join(names), data, rows, images)


class Leak(NamedTuple):
    """A finding, with the training images that it is about, as rows of their store."""

    finding: Finding
    train: Split
    images: np.ndarray

    def image_names(self) -> set[str]:
        """Return those images' names, as the training table writes them."""
        examples, slots = np.isin(self.train.images, self.images).nonzero()
        lists = self.train.data.column("images", self.train.rows[examples]).to_pylist()
        return {names[slot] for names, slot in zip(lists, slots.tolist(), strict=True)}


def is_test_split(name: str) -> bool:
    return name.lower().startswith("test")


def held_out_splits(data_set: str, data: ExampleData, settings: DataSettings) -> Iterator[Split]:
    """Yield the validation split and the test splits, unless they are trained on."""
    names = {canonical_split(settings.validation_split or ""), *filter(is_test_split, data.splits)}
    names -= set(map(canonical_split, settings.train_split))
    for name in sorted(names.intersection(data.splits)):
        # A split that the task cannot read cannot be scored either, and must not stop training.
        with suppress(UniterError):
            yield Split.read(data_set, data, [name])


def find_leaks(
    training: Sequence[Split], held_out: Sequence[Split], by_image: bool, quick: bool
) -> Iterator[Leak]:
    """Compare every held-out split with every training split.

    Args:
        by_image: whether a score counts on unseen images, as in pretraining and retrieval.
            Elsewhere a label belongs to an image and a text together.
    """
    for train, split in product(training, held_out):
        store, is_trained = split.data.store, np.zeros(len(train.data.store.counts) + 1, bool)
        is_trained[train.images] = True  # here and below, the extra last place takes -1
        images = np.unique(split.images[split.images >= 0])
        leaked, copies = _same_images(store, images, train.data.store, is_trained, quick)
        if not len(leaked):
            continue
        # Both sides give each shared image one number, the row of its first copy, and others -1.
        firsts = _first_copies(store, images)
        numbers, train_numbers = np.full(len(store.counts) + 1, -1), np.full(len(is_trained), -1)
        numbers[images] = np.where(np.isin(firsts, firsts[images.searchsorted(leaked)]), firsts, -1)
        train_numbers[copies] = numbers[leaked]
        shared = numbers[split.images]
        if by_image:
            findings = _seen_images(train, split, shared, is_trained)
        else:
            findings = _seen_examples(train, split, shared, train_numbers[train.images])
        yield from (Leak(finding, train, copies) for finding in findings)


def _seen_images(
    train: Split, split: Split, shared: np.ndarray, is_trained: np.ndarray
) -> Iterator[Finding]:
    is_seen = shared.max(1) >= 0
    flag = partial(flag_examples, split.data, split.rows, split.name, is_seen)
    if train.data is not split.data:
        what = f"an image that the training data of {train.data_set} has too"
        return flag("fault", "leaked-images", what, EXCLUDE)
    if (is_trained[split.images] & (split.images >= 0)).any():
        what = "an image that the training data has too"
        return flag("fault", "leaked-images", what, SPLIT_BY_IMAGE)
    what = "an image that the training data has under another name"
    return flag(_severity(is_seen), "leaked-images", what, EXCLUDE)


def _seen_examples(
    train: Split, split: Split, shared: np.ndarray, train_shared: np.ndarray
) -> Iterator[Finding]:
    flag = partial(flag_examples, split.data, split.rows, split.name)
    trained = set(_model_inputs(train, train_shared))
    is_repeat = shared.min(1) >= 0
    is_repeat[is_repeat] = [example in trained for example in _model_inputs(split, shared)]
    what = "the image and the text of a training example"
    remedy = f"Remove the repeats. {SPLIT_BY_IMAGE}"
    yield from flag(is_repeat, _severity(is_repeat), "leaked-examples", what, remedy)

    what = "an image that the training data has with another text"
    remedy = f"Some benchmarks mean this. To score on unseen images instead: {SPLIT_BY_IMAGE}"
    yield from flag((shared.max(1) >= 0) & ~is_repeat, "warning", "shared-images", what, remedy)


def _model_inputs(split: Split, shared: np.ndarray) -> list[str]:
    """Describe each example whose images are all shared, whatever its letter case and spacing."""
    data, chosen = split.data, shared.min(1) >= 0
    texts = [data.column(name, split.rows[chosen]).to_pylist() for name in data.required.texts]
    examples = zip(shared[chosen].tolist(), *texts, strict=True)
    return [repr([str(part).casefold().split() for part in example]) for example in examples]


def _severity(is_affected: np.ndarray) -> Severity:
    return "fault" if is_affected.mean() > MAX_STRAY_SHARE else "warning"


def _same_images(
    union: StoreUnion, images: np.ndarray, among: StoreUnion, is_wanted: np.ndarray, quick: bool
) -> np.ndarray:
    """Return [2, pairs]: a row of `images`, and a wanted row of `among` with the same image.

    Of `images` with identical features, the first stands for all. Two images are the same if their
    features are identical, as they are for one key of one store, or, unless `quick`, their photos.
    Between stores, a name alone proves nothing, since many data sets number their files: the
    regions must nearly agree too.
    """
    pairs = [np.zeros((2, 0), np.int64)]
    sides = (zip(side.stores, side.starts, strict=True) for side in (union, among))
    for (store, start), (other, other_start) in product(*sides):
        rows = images[(images >= start) & (images < start + len(store))] - start
        wanted = is_wanted[other_start : other_start + len(other)]
        checksums = store.checksums["features"][rows]
        matches = [_equal_values(rows, checksums, other.checksums["features"], wanted)]
        if not quick:
            matches.append(_equal_values(rows, store.identities[rows], other.identities, wanted))
        if store.folder != other.folder:
            unmatched = np.setdiff1d(rows, matches[0][0])
            matches.append(_namesakes(store, unmatched, other, wanted, quick))
        pairs.append(np.hstack(matches) + np.array([[start], [other_start]]))
    return np.hstack(pairs)


def _first_copies(union: StoreUnion, images: np.ndarray) -> np.ndarray:
    """Return, for each of the ascending `images`, the first of them with identical features."""
    firsts = images.copy()
    for store, start in zip(union.stores, union.starts, strict=True):
        is_here = (images >= start) & (images < start + len(store))
        checksums = store.checksums["features"][images[is_here] - start]
        _, places, inverse = np.unique(checksums, return_index=True, return_inverse=True)
        firsts[is_here] = images[is_here][places[inverse]]
    return firsts


def _equal_values(
    rows: np.ndarray, values: pa.Array, among: pa.Array, is_wanted: np.ndarray
) -> np.ndarray:
    """Return [2, pairs]: the first of `rows` with a value, and each wanted place of it `among`."""
    places = pc.index_in(among, pa.array(values))
    others = np.flatnonzero(np.asarray(places.is_valid()) & is_wanted)
    return np.stack([rows[places.take(others).to_numpy()], others])


def _namesakes(
    store: FeatureStore, rows: np.ndarray, among: FeatureStore, is_wanted: np.ndarray, quick: bool
) -> np.ndarray:
    """Pair images by name and regions. A quick check knows only equal keys, and reads a few."""
    keys = store.keys.take(rows).combine_chunks()
    pairs = _equal_values(rows, keys, among.keys, is_wanted)
    if quick:
        pairs = pairs[:, :: max(pairs.shape[1] // QUICK_NAMESAKES, 1)]
    else:
        with suppress(UniterError):  # the names of two data sets may well be ambiguous together
            others = match_keys(keys, among.keys, any_folder=True)
            pairs = np.stack([rows, others])[:, (others >= 0) & is_wanted[others]]
    return pairs[:, [_nearly_agree(store, a, among, b) for a, b in pairs.T.tolist()]]


def _nearly_agree(store: FeatureStore, row: int, other: FeatureStore, other_row: int) -> bool:
    # From the side with fewer regions, because the stores may keep different numbers.
    if store.counts[row] > other.counts[other_row]:
        return _nearly_agree(other, other_row, store, row)
    overlaps, _, cosines, _ = compare_regions(store, row, other, other_row)
    return bool(
        len(cosines) and np.median(overlaps) >= SAME_IOU and np.median(cosines) >= SAME_COSINE
    )
