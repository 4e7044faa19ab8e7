"""Chooses, image by image, which examples are kept and which split they are in."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.data.examples import canonical_split
from uniter.data.image_keys import Strings, index_in, match_keys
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

    def __init__(self, selection: Selection, encoding: str) -> None:
        self._selection = selection
        self._lists = [
            (canonical_split(s), _ImageList(f, encoding)) for s, f in selection.split_files
        ]
        self._excluded = [_ImageList(file, encoding) for file in selection.exclude]
        self._store = FeatureStore(selection.only_in) if selection.only_in else None

    def apply(self, examples: pa.Table) -> tuple[pa.Table, np.ndarray, np.ndarray]:
        """Return the examples with their new splits, and two masks [examples] to leave out.

        The masks mark those that are excluded, and the others that lack features.
        """
        selection, images, splits = self._selection, _Images(examples["images"]), examples["split"]
        if selection.split is not None:
            splits = pa.repeat(canonical_split(selection.split), len(examples))
        elif self._lists:
            splits = self._listed_splits(images)
        if selection.renamed_splits:
            splits = _renamed(splits, selection.renamed_splits)
        if selection.holdout:
            # Imported here, because scipy's graphs would slow down the start of every import.
            from uniter.importers.holdout import hold_out

            splits = hold_out(images.column, splits, selection.holdout, self._store)

        excluded, featureless = np.zeros((2, len(examples)), bool)
        for listed in self._excluded:
            excluded |= images.examples_with(listed.may_hold(images.names))
        if self._store is not None:
            featureless = images.examples_with(match_keys(images.names, self._store.keys) < 0)
        examples = examples.set_column(
            examples.column_names.index("split"), examples.field("split"), splits
        )
        return examples, excluded, featureless & ~excluded

    def _listed_splits(self, images: "_Images") -> pa.Array:
        list_of = np.full(len(images.column), len(self._lists))
        for number, (split, listed) in enumerate(self._lists):
            logger.info("The %s images are those in %s.", split, listed.path)
            holds = images.examples_with(listed.holds(images.names))
            for other, (other_split, earlier) in enumerate(self._lists[:number]):
                if other_split != split and (both := holds & (list_of == other)).any():
                    shown = " with ".join(map(repr, images.column[both.argmax()].as_py()))
                    raise UniterError(
                        f"The image {shown} is in both {earlier.path} and {listed.path}. "
                        "Keep it in one split."
                    )
            list_of[holds] = number
        if (unlisted := list_of == len(self._lists)).any():
            strays = pc.unique(pc.list_flatten(images.column.filter(unlisted)))
            message = "Images in no list get the split %r: %s of them, such as %s."
            logger.warning(message, UNLISTED, f"{len(strays):,}", strays[0])
        return pa.array([split for split, _ in self._lists] + [UNLISTED]).take(list_of)


def _renamed(splits: Strings, renamed_splits: Mapping[str, str]) -> pa.Array:
    new_names = {canonical_split(old): new for old, new in renamed_splits.items()}
    names = (distinct := pc.unique(splits)).to_pylist()
    if absent := sorted(new_names.keys() - names):
        raise UniterError(f"There is no split {absent[0]!r} to rename. Choose from {names}.")
    renamed = [canonical_split(new_names.get(name, name)) for name in names]
    return pa.array(renamed).take(index_in(splits, distinct))


class _Images:
    """The examples' column of images, with its distinct names. Those are found only if needed."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.column = column

    @cached_property
    def names(self) -> pa.Array:
        return pc.unique(pc.list_flatten(self.column))

    def examples_with(self, is_chosen: np.ndarray) -> np.ndarray:
        """Turn a mask [names] into the mask [examples] of those that have any of the names."""
        mentions = pc.is_in(pc.list_flatten(self.column), self.names.filter(is_chosen))
        examples = pc.list_parent_indices(self.column).filter(mentions)
        return np.bincount(np.asarray(examples), minlength=len(self.column)) > 0


class _ImageList:
    """A file with the name of an image on each line."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        names = (line.strip().strip('"') for _, line in read_lines(Path(path), encoding))
        self._names = pc.unique(pa.array(filter(None, names), pa.string()))

    def holds(self, images: pa.Array) -> np.ndarray:
        """Return [images], true for those that are listed."""
        rows = match_keys(images, self._names)
        self._warn_of_unused(np.isin(np.arange(len(self._names)), rows))
        return rows >= 0

    def may_hold(self, images: pa.Array) -> np.ndarray:
        """Match in any folder and any letter case, since an image that is missed would leak."""
        distinct = pc.unique(lowercase := pc.utf8_lower(self._names))
        rows = match_keys(pc.utf8_lower(images), distinct, any_folder=True)
        self._warn_of_unused(np.isin(index_in(lowercase, distinct), rows))
        return rows >= 0

    def _warn_of_unused(self, is_used: np.ndarray) -> None:
        if len(unused := self._names.filter(~is_used)):
            message = "%s of the %s names in %s fit no image, such as %r."
            counts = f"{len(unused):,}", f"{len(self._names):,}"
            logger.warning(message, *counts, self.path, unused[0].as_py())
