"""Choosing, image by image, which examples are kept and which split they are in."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.data.examples import canonical_split
from uniter.data.image_keys import Strings, match_keys
from uniter.data.store import FeatureStore
from uniter.data.text_files import read_lines
from uniter.errors import UniterError

UNLISTED = "unlisted"

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The options that all formats share.

    Attributes:
        split: the split of every example, whatever the source says.
        split_files: pairs of a split and a file that lists its images, one name on each line.
            Examples with no image in any of the files get the split "unlisted".
        renamed_splits: new names for the source's splits, such as {"dev": "train"}.
        holdout: the fraction of the training images to move to "val". No photo is then in both.
        exclude: files that list images to leave out.
        only_in: a feature store. Images that it lacks are left out.
    """

    split: str | None = None
    split_files: Sequence[tuple[str, Path]] = ()
    renamed_splits: Mapping[str, str] = field(default_factory=dict)
    holdout: float = 0.0
    exclude: Sequence[Path] = ()
    only_in: Path | None = None

    def __post_init__(self) -> None:
        if self.split is not None and self.split_files:
            raise UniterError("Give either --split or --split-file, not both.")
        if "" in (self.split, *dict(self.split_files), *self.renamed_splits.values()):
            raise UniterError("A split needs a name, such as train, val or test.")
        if not 0 <= self.holdout < 1:
            raise UniterError(f"--holdout is {self.holdout}. Give a fraction, such as 0.05.")


class Selector:
    """Applies a selection. It reads its files at once, so a wrong path fails before the import."""

    def __init__(self, selection: Selection, encoding: str = "utf-8") -> None:
        self._split, self._holdout = selection.split, selection.holdout
        self._renamed = {canonical_split(a): b for a, b in selection.renamed_splits.items()}
        self._splits = [
            (canonical_split(s), _ImageList(f, encoding)) for s, f in selection.split_files
        ]
        self._excluded = [_ImageList(file, encoding) for file in selection.exclude]
        self._store = FeatureStore(selection.only_in) if selection.only_in else None

    def splits(self, examples: pa.Table) -> pa.ChunkedArray:
        splits = examples["split"]
        if self._split is not None:
            splits = pa.chunked_array([pa.repeat(canonical_split(self._split), len(examples))])
        elif self._splits:
            splits = self._listed_splits(examples)
        if self._renamed:
            splits = self._renamed_splits(splits)
        if self._holdout:
            # Imported here, because scipy's graphs would slow down the start of every import.
            from uniter.importers.holdout import hold_out

            splits = hold_out(examples["images"], splits, self._holdout, self._store)
        return splits

    def left_out(self, examples: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the examples that are excluded, and of the others that lack features."""
        excluded, featureless = np.zeros((2, len(examples)), bool)
        if self._excluded or self._store is not None:
            images = _Images(examples)
            for listed in self._excluded:
                excluded |= images.examples_with(listed.may_hold(images.names))
            if self._store is not None:
                featureless = images.examples_with(match_keys(images.names, self._store.keys) < 0)
        return excluded, featureless & ~excluded

    def _listed_splits(self, examples: pa.Table) -> pa.ChunkedArray:
        images, names = _Images(examples), [split for split, _ in self._splits] + [UNLISTED]
        list_of = np.full(len(examples), len(self._splits))
        for number, (split, listed) in enumerate(self._splits):
            logger.info("The %s images are those in %s.", split, listed.path)
            holds = images.examples_with(listed.holds(images.names))
            for other, (other_split, earlier) in enumerate(self._splits[:number]):
                if other_split != split and (both := holds & (list_of == other)).any():
                    shown = " with ".join(map(repr, examples["images"][both.argmax()].as_py()))
                    raise UniterError(
                        f"The image {shown} is in both {earlier.path} and {listed.path}. "
                        "Keep it in one split."
                    )
            list_of[holds] = number
        if (unlisted := list_of == len(self._splits)).any():
            strays = pc.unique(pc.list_flatten(examples["images"].filter(unlisted)))
            message = "Images in no list get the split %r: %s of them, such as %s."
            logger.warning(message, UNLISTED, f"{len(strays):,}", strays[0])
        return pa.chunked_array([pa.array(names).take(list_of)])

    def _renamed_splits(self, splits: pa.ChunkedArray) -> pa.ChunkedArray:
        distinct, split_of = _distinct(splits)
        names = distinct.to_pylist()
        if absent := sorted(self._renamed.keys() - names):
            raise UniterError(f"There is no split {absent[0]!r} to rename. Choose from {names}.")
        renamed = [canonical_split(self._renamed.get(name, name)) for name in names]
        return pa.chunked_array([pa.array(renamed).take(split_of)])


class _Images:
    """The distinct images of some examples."""

    def __init__(self, examples: pa.Table) -> None:
        self.names, self._name_of = _distinct(pc.list_flatten(examples["images"]))
        self._example_of = np.asarray(pc.list_parent_indices(examples["images"]))
        self._count = len(examples)

    def examples_with(self, chosen: np.ndarray) -> np.ndarray:
        """From a mask of the names, the mask of the examples that have any of them."""
        return np.bincount(self._example_of[chosen[self._name_of]], minlength=self._count) > 0


class _ImageList:
    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        names = (line.strip().strip('"') for _, line in read_lines(Path(path), encoding))
        self._names = pc.unique(pa.array(filter(None, names), pa.string()))

    def holds(self, images: pa.Array) -> np.ndarray:
        rows = match_keys(images, self._names)
        self._warn_of_unused(np.setdiff1d(np.arange(len(self._names)), rows))
        return rows >= 0

    def may_hold(self, images: pa.Array) -> np.ndarray:
        """Match in any folder and any letter case, since an image that is missed would leak."""
        rows = match_keys(images, self._names, any_folder=True)
        distinct, place_of = _distinct(pc.utf8_lower(self._names))
        places = match_keys(pc.utf8_lower(images), distinct, any_folder=True)
        is_used = np.isin(place_of, np.append(places, place_of[rows[rows >= 0]]))
        self._warn_of_unused(np.flatnonzero(~is_used))
        return (rows >= 0) | (places >= 0)

    def _warn_of_unused(self, unused: np.ndarray) -> None:
        if len(unused):
            logger.warning(
                "%s of the %s names in %s fit no image, such as %r.",
                f"{len(unused):,}",
                f"{len(self._names):,}",
                self.path,
                self._names[unused[0]].as_py(),
            )


def _distinct(names: Strings) -> tuple[pa.Array, np.ndarray]:
    """The distinct names, and each name's place among them."""
    distinct = pc.unique(names)
    return distinct, np.asarray(pc.index_in(names, distinct))
