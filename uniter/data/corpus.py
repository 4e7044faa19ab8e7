"""The examples of one split: their texts as tokens, their images and their vectors."""

import copy
import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from uniter.batch import ranges, starts_of
from uniter.data.dataset import Arrays, Dataset
from uniter.data.example_data import ExampleData
from uniter.data.tokens import TextEncoder
from uniter.data.vectors import TextVectors, VectorColumn

logger = logging.getLogger(__name__)

NO_TEXT = -1


class Text(NamedTuple):
    """Token sequences laid end to end.

    Attributes:
        examples: [sequences], whose text each is.
        input_ids, token_type_ids: [tokens].
        lengths: [sequences], with special tokens.
        word_starts, word_counts: [segments], the runs between special tokens.
    """

    examples: np.ndarray
    input_ids: np.ndarray
    token_type_ids: np.ndarray
    lengths: np.ndarray
    word_starts: np.ndarray
    word_counts: np.ndarray


class Corpus:
    """Some rows of a table, numbered from 0 in the order of their images on disk.

    Attributes:
        rows: [examples], in the table.
        images: [examples, images of each], rows of the store.
        image_ids: [examples], ascending, and equal where the first image is the same.
        region_counts: [examples], over all images of each.
        text_lengths: [examples], with CLS and SEP.
        piece_counts: [examples, texts of each], in wordpieces.
        cut_counts: [examples], how many of its texts have lost their ends.
    """

    def __init__(self, data: Dataset, rows: np.ndarray, max_wordpieces: int) -> None:
        self.data, self.store = data, data.store
        if data.encoder:
            facts = data.wordpieces.version, max_wordpieces
            arrays = data.cached(rows, facts, lambda: _arrange(data, rows, max_wordpieces))
        else:  # Examples of ready vectors alone have no text and no regions.
            zeros = np.zeros((len(rows), 1), np.int64)
            arrays = defaultdict(lambda: zeros, rows=rows[:, None], images=zeros[:, :0])
        self.rows, self.images = arrays["rows"][:, 0], arrays["images"]
        self.image_ids = self.images[:, 0] if data.encoder else np.arange(len(rows))
        self.region_counts = arrays["region_counts"][:, 0]
        self.piece_counts, self._piece_starts = arrays["piece_counts"], arrays["piece_starts"]
        self.text_lengths = arrays["first_text_lengths"][:, 0]
        self.cut_counts = arrays["cut_counts"][:, 0]
        if cut := self.cut_counts.sum():
            logger.warning("%d texts in %s are cut to %d wordpieces", cut, data, max_wordpieces)
        self._texts = np.broadcast_to(0, (len(rows), 1))
        self._types: Sequence[int] = (0,)

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> pa.Array:
        return self.data.column(name, self.rows)

    @cached_property
    def vectors(self) -> dict[str, VectorColumn | TextVectors]:
        data, rows = self.data, self.rows
        ready = {name: VectorColumn(data, name, rows) for name in data.required.vectors}
        return ready | {name: TextVectors(data, name, rows) for name in data.embedders}

    def composed(self, texts: np.ndarray, types: Sequence[int]) -> Self:
        """Return a copy in which each example's text is the `join` of its row of `texts`."""
        corpus = copy.copy(self)
        corpus._texts, corpus._types = texts, types
        corpus.text_lengths = (np.take_along_axis(self.piece_counts, texts, 1) + 1).sum(1) + 1
        return corpus

    def longest(self) -> tuple[int, int]:
        """Return the most text tokens, and the most regions, that any example has."""
        return int(self.text_lengths.max()), int(self.region_counts.max())

    @cached_property
    def first_examples(self) -> np.ndarray:
        """Return [distinct images], the first example of each."""
        return np.unique(self.image_ids, return_index=True)[1]

    @cached_property
    def image_numbers(self) -> np.ndarray:
        """Return [examples], the number of each one's image among the distinct ones."""
        return np.unique(self.image_ids, return_inverse=True)[1]

    @property
    def table(self) -> ExampleData:
        """Return `data`, for the checks and accounts that only data on disk has."""
        assert isinstance(self.data, ExampleData)
        return self.data

    @property
    def encoder(self) -> TextEncoder:
        assert self.data.encoder
        return self.data.encoder

    @cached_property
    def finite_images(self) -> Arrays:
        """Return for each of the store's arrays [images], true once it has been found finite."""
        count = len(self.store.counts)
        return defaultdict(lambda: np.zeros(count, bool))

    def text(self, examples: np.ndarray) -> Text:
        if not self.data.encoder:
            nothing = examples[:0]
            return Text(examples, nothing, nothing, self.text_lengths[examples], nothing, nothing)
        return self.join(examples, self._texts[examples], self._types)

    def join(self, examples: np.ndarray, texts: np.ndarray, types: Sequence[int]) -> Text:
        """Return `[CLS] first [SEP] second ... [SEP]` for each example.

        Args:
            texts: [examples, segments], the number of each segment's text, or `NO_TEXT`.
            types: [segments]. A special token has the type of the words after it, or if it is the
                last, of those before.
        """
        present = texts != NO_TEXT
        owners, segments = present.nonzero()
        chosen = examples[owners], texts[present]
        counts = self.piece_counts[chosen]
        is_last = np.diff(owners, append=len(examples)) != 0
        sizes = 1 + counts + is_last
        lengths = np.diff(np.cumsum(sizes)[is_last], prepend=0)
        starts = starts_of(sizes) + 1

        ids = np.full(sizes.sum(), self.encoder.sep)
        ids[starts_of(lengths)] = self.encoder.cls
        ids[ranges(starts, counts)] = self.data.wordpieces.ids[
            ranges(self._piece_starts[chosen], counts)
        ]
        token_types = np.array(types)[segments].repeat(sizes)
        return Text(examples, ids, token_types, lengths, starts, counts)


def _arrange(data: Dataset, rows: np.ndarray, max_wordpieces: int) -> Arrays:
    """Sort the rows by image, and measure their texts and regions."""
    images = data.find_images(rows)
    order = np.argsort(images[:, 0], kind="stable")
    rows, images = rows[order], images[order]
    whole = data.wordpieces.lengths[rows]
    data.refuse(rows[~whole.all(1)], "have no words", "Correct or remove them.", "empty-texts")
    counts = whole.clip(max=min(max_wordpieces, whole.max(initial=0))).astype(np.int64)
    return {
        "rows": rows[:, None],
        "images": images,
        "region_counts": data.store.counts[images].sum(1, keepdims=True),
        "piece_counts": counts,
        "piece_starts": data.wordpieces.starts[rows],
        "first_text_lengths": counts[:, :1] + 2,
        "cut_counts": (whole > counts).sum(1, keepdims=True, dtype=np.int16),
    }
