"""One split of an example table, joined to its wordpieces and its features."""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from uniter.batch import ranges, starts_of
from uniter.data.examples import canonical_split, examples_path, open_examples
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.data.tokens import Vocabulary, Wordpieces
from uniter.errors import UniterError

logger = logging.getLogger(__name__)


class CaptionedImages:
    """An example table whose examples have one image each, and the store of those images."""

    def __init__(self, examples: Path, features: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        self.path = examples_path(examples)
        self.store = FeatureStore(features)
        self.vocabulary = Vocabulary.of(tokenizer)
        self._tokenizer = tokenizer
        with open_examples(self.path) as file:
            self.table = file.read(["id", "images", "split"])
        self.splits: list[str] = sorted(pc.unique(self.table["split"]).to_pylist())

    @cached_property
    def wordpieces(self) -> Wordpieces:
        return Wordpieces.of(self.path, self._tokenizer)

    def refuse(self, rows: np.ndarray, problem: str, remedy: str) -> None:
        """Raise an error about these rows of the table, if there are any."""
        if len(rows):
            first = self.table.slice(rows[0], 1).to_pylist()[0]
            raise UniterError(
                f"{len(rows):,} of the examples in {self.path} {problem}. The first has the id "
                f"{first['id']!r} and the image {', '.join(first['images'])}. {remedy}"
            )


class Corpus:
    """Examples are numbered from 0, in the order of their images on disk.

    Attributes:
        images: [examples], rows of the store.
        text_lengths: [examples], with CLS and SEP.
    """

    def __init__(self, data: CaptionedImages, split: str, max_wordpieces: int) -> None:
        self.store, self.vocabulary = data.store, data.vocabulary
        self.name = f"the {split} split of {data.path}"
        rows = np.flatnonzero(pc.equal(data.table["split"], canonical_split(split)))
        if not len(rows):
            raise UniterError(
                f"{data.path} has no split named {split!r}. Use one of: {', '.join(data.splits)}."
            )
        names = data.table["images"].take(rows)
        data.refuse(
            rows[np.asarray(pc.list_value_length(names)) != 1],
            "do not have exactly one image",
            "Pretraining takes one image per caption.",
        )
        images = match_keys(pc.list_flatten(names), self.store.keys)
        data.refuse(
            rows[images < 0],
            f"have no features in {self.store.folder}",
            "Extract the missing images into that store, or leave their captions out with "
            f"`uniter import ... --only-in {self.store.folder}`.",
        )
        order = np.argsort(images, kind="stable")
        rows, self.images = rows[order], images[order]

        pieces = data.wordpieces
        lengths = pieces.lengths[rows].astype(np.int64)
        data.refuse(rows[lengths == 0], "have no words", "Correct or remove them.")
        if cut := (lengths > max_wordpieces).sum():
            logger.warning(
                "%d texts in %s are cut to %d wordpieces", cut, self.name, max_wordpieces
            )
        self.text_lengths = lengths.clip(max=max_wordpieces) + 2
        self._ids, self._starts = pieces.ids, pieces.starts[rows]

    def __len__(self) -> int:
        return len(self.images)

    def input_ids(self, examples: np.ndarray) -> np.ndarray:
        """`[CLS] text [SEP]` for each example, end to end."""
        lengths = self.text_lengths[examples]
        starts = starts_of(lengths)
        ids = np.full(lengths.sum(), self.vocabulary.sep)
        ids[starts] = self.vocabulary.cls
        ids[ranges(starts + 1, lengths - 2)] = self._ids[
            ranges(self._starts[examples], lengths - 2)
        ]
        return ids
