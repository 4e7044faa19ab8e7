"""Evaluation images in the training data. docs/checking.md explains which are faults."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from uniter.data.example_data import ExampleData
from uniter.train.checks.findings import SHOWN, Finding, Severity
from uniter.train.checks.same_images import first_copies, same_images

STRAY = 0.01  # of a split's examples: public benchmarks have a few repeats that nobody meant

BY_IMAGE = "Split by image, with `uniter import ... --holdout FRACTION` or `--split-file`."
EXCLUDE = (
    "`uniter check CONFIG --leaks DIR` lists them, for `uniter import ... --exclude FILE` to leave "
    "out of the training data."
)


@dataclass(frozen=True)
class Split:
    """`images` is [rows, images of each], as rows of the store, or -1."""

    data_set: str
    name: str
    data: ExampleData
    rows: np.ndarray
    images: np.ndarray


@dataclass(frozen=True)
class Leak:
    """`image_names` are those of the training data, as its table writes them."""

    finding: Finding
    train: Split
    train_images: np.ndarray

    @property
    def image_names(self) -> list[str]:
        owners, slots = np.isin(self.train.images, self.train_images).nonzero()
        names = self.train.data.column("images", self.train.rows[owners]).to_pylist()
        return sorted({each[slot] for each, slot in zip(names, slots.tolist(), strict=True)})


def find_leaks(
    training: Sequence[Split], held_out: Sequence[Split], by_image: bool, quick: bool
) -> Iterator[Leak]:
    """`by_image`: whether a score counts on unseen images, as in pretraining and retrieval.

    Elsewhere a label belongs to an image and a text together.
    """
    for train, split in product(training, held_out):
        is_trained = _mask(train.images, len(train.data.store.counts))
        own = np.unique(split.images[split.images >= 0])
        firsts = first_copies(split.data.store, own)
        pairs = same_images(split.data.store, own, train.data.store, is_trained, quick)
        if not pairs.size:
            continue
        # Each image by the row that stands for it, or -1 if training does not have it.
        identity = np.full(len(split.data.store.counts) + 1, -1)
        identity[own] = np.where(np.isin(firsts, firsts[own.searchsorted(pairs[0])]), firsts, -1)
        trained = np.full(len(is_trained) + 1, -1)
        trained[pairs[1]] = identity[pairs[0]]
        shown = identity[split.images]
        findings = (
            [_seen_images(train, split, shown, is_trained)]
            if by_image
            else _seen_examples(train, split, shown, trained[train.images])
        )
        yield from (Leak(finding, train, pairs[1]) for finding in findings)


def _mask(rows: np.ndarray, size: int) -> np.ndarray:
    mask = np.zeros(size + 1, bool)  # the last one takes -1
    mask[rows] = True
    return mask[:size]


def _seen_images(train: Split, split: Split, shown: np.ndarray, is_trained: np.ndarray) -> Finding:
    seen = shown.max(1) >= 0
    if train.data is not split.data:
        what = f"an image that the training data of {train.data_set} has too"
        return _finding("fault", "leaked-images", split, seen, what, EXCLUDE)
    if (is_trained[split.images] & (split.images >= 0)).any():
        what = "an image that the training data has too"
        return _finding("fault", "leaked-images", split, seen, what, BY_IMAGE)
    what = "an image that the training data has under another name"
    return _finding(_by_share(seen), "leaked-images", split, seen, what, EXCLUDE)


def _seen_examples(
    train: Split, split: Split, shown: np.ndarray, trained: np.ndarray
) -> Iterator[Finding]:
    known = set(_inputs(train, trained, trained.min(1) >= 0))
    repeated = shown.min(1) >= 0
    repeated[repeated] = [each in known for each in _inputs(split, shown, repeated)]
    if repeated.any():
        what = "the image and the text of a training example"
        remedy = f"Remove the repeats. {BY_IMAGE}"
        yield _finding(_by_share(repeated), "leaked-examples", split, repeated, what, remedy)
    if (shared := (shown.max(1) >= 0) & ~repeated).any():
        what = "an image that the training data has with another text"
        remedy = f"Some benchmarks mean this. To score on unseen images instead: {BY_IMAGE}"
        yield _finding("warning", "shared-images", split, shared, what, remedy)


def _inputs(split: Split, images: np.ndarray, which: np.ndarray) -> list[str]:
    """All that a model sees of each example, without regard to letter case and spacing."""
    texts = [split.data.column(n, split.rows[which]).to_pylist() for n in split.data.required.texts]
    examples = zip(images[which].tolist(), *texts, strict=True)
    return [repr([str(part).casefold().split() for part in example]) for example in examples]


def _by_share(is_affected: np.ndarray) -> Severity:
    return "fault" if is_affected.mean() > STRAY else "warning"


def _finding(
    severity: Severity, kind: str, split: Split, is_affected: np.ndarray, what: str, remedy: str
) -> Finding:
    rows = np.sort(split.rows[is_affected])
    problem = f"{len(rows):,} of the {len(split.rows):,} examples in {split.name} have {what}."
    first = split.data.names(rows[:SHOWN])
    return Finding(severity, kind, str(split.data), problem, remedy, len(rows), first)
