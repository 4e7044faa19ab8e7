"""Choosing, image by image, which examples are kept and which split they are in."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from uniter.data.examples import canonical_split
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.data.text_files import read_lines
from uniter.errors import UniterError

UNLISTED = "unlisted"

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The options that all formats share. An example's first image decides its split.

    Attributes:
        split: the split of every example, whatever the source says.
        split_files: pairs of a split and a file that lists its images, one name on each line.
            Images in none of the files get the split "unlisted".
        holdout: the fraction of the training images to move to "val", by a hash of their names.
        exclude: files that list images to leave out.
        only_in: a feature store. Images that it lacks are left out.
    """

    split: str | None = None
    split_files: Sequence[tuple[str, Path]] = ()
    holdout: float = 0.0
    exclude: Sequence[Path] = ()
    only_in: Path | None = None

    def __post_init__(self) -> None:
        if self.split is not None and self.split_files:
            raise UniterError("Give either --split or --split-file, not both.")
        if self.split == "" or any(not split for split, _ in self.split_files):
            raise UniterError("A split needs a name, such as train, val or test.")
        if not 0 <= self.holdout < 1:
            raise UniterError(f"--holdout is {self.holdout}. Give a fraction, such as 0.05.")


class Selector:
    """Applies a selection. It reads its files at once, so a wrong path fails before the import."""

    def __init__(self, selection: Selection) -> None:
        self._holdout = selection.holdout
        self._splits = [(canonical_split(s), _ImageList(f)) for s, f in selection.split_files]
        self._excluded = [_ImageList(file) for file in selection.exclude]
        self._store = FeatureStore(selection.only_in) if selection.only_in else None

    def splits(self, examples: pa.Table) -> pa.ChunkedArray:
        splits = examples["split"]
        if not (self._splits or self._holdout):
            return splits
        images, image_of = _distinct(pc.list_element(examples["images"], 0))
        if self._splits:
            splits = self._listed_splits(images).take(image_of)
        if self._holdout:
            hashes = (xxhash.xxh3_64_intdigest(image.as_py().encode()) for image in images)
            held = np.fromiter(hashes, np.uint64) < self._holdout * 2**64
            moved = pc.and_(pc.equal(splits, "train"), held[image_of])
            if not pc.any(moved).as_py():
                logger.warning("--holdout %s moves no training image to val.", self._holdout)
            splits = pc.if_else(moved, "val", splits)
        return splits

    def left_out(self, examples: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the examples that are excluded, and of the others that lack features."""
        excluded, featureless = np.zeros((2, len(examples)), bool)
        if self._excluded or self._store is not None:
            images, image_of = _distinct(pc.list_flatten(examples["images"]))
            example_of = np.asarray(pc.list_parent_indices(examples["images"]))
            for listed in self._excluded:
                excluded[example_of[listed.holds(images)[image_of]]] = True
            if self._store is not None:
                featureless[example_of[match_keys(images, self._store.keys)[image_of] < 0]] = True
        return excluded, featureless & ~excluded

    def _listed_splits(self, images: pa.Array) -> pa.Array:
        names = [split for split, _ in self._splits] + [UNLISTED]
        list_of = np.full(len(images), len(self._splits))
        for number, (split, listed) in enumerate(self._splits):
            logger.info("The %s images are those in %s.", split, listed.path)
            holds = listed.holds(images)
            for other, (other_split, earlier) in enumerate(self._splits[:number]):
                if other_split != split and len(both := images.filter(holds & (list_of == other))):
                    raise UniterError(
                        f"The image {both[0].as_py()!r} is in both {earlier.path} and "
                        f"{listed.path}. Keep it in one split."
                    )
            list_of[holds] = number
        if len(unlisted := images.filter(list_of == len(self._splits))):
            logger.warning(
                "Images in no list get the split %r: %s of them, such as %s.",
                UNLISTED,
                f"{len(unlisted):,}",
                unlisted[0],
            )
        return pa.array(names).take(list_of)


class _ImageList:
    def __init__(self, path: Path) -> None:
        self.path = path
        names = (line.strip().strip('"') for _, line in read_lines(Path(path)))
        self._names = pc.unique(pa.array(filter(None, names), pa.string()))

    def holds(self, images: pa.Array) -> np.ndarray:
        rows = match_keys(images, self._names)
        unused = np.setdiff1d(np.arange(len(self._names)), rows)
        if len(unused):
            logger.warning(
                "%s of the %s names in %s fit no image, such as %r.",
                f"{len(unused):,}",
                f"{len(self._names):,}",
                self.path,
                self._names[unused[0]].as_py(),
            )
        return rows >= 0


def _distinct(names: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """The distinct names, and each name's place among them."""
    distinct = pc.unique(names)
    return distinct, match_keys(names, distinct)
