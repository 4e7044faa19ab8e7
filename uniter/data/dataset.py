"""The `Dataset` protocol that tasks read, and its implementation for examples in memory.

The implementation for examples on disk is `uniter.data.example_data.ExampleData`.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from uniter.data.store import Manifest, Regions
from uniter.data.tokens import UNKNOWN_WORDS, TextEncoder, Wordpieces
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

MAX_LISTED = 10

Arrays = dict[str, np.ndarray]
# Maps texts to vectors [texts, width].
Embedder = Callable[[tuple[str, ...]], np.ndarray]


@dataclass(frozen=True)
class RequiredColumns:
    """The texts, images and ready vectors that a task reads of each example.

    Attributes:
        texts: how many texts each text column holds. Texts are numbered across the columns.
        texts_per_sequence: the most that are joined into one sequence.
        images: the length of `images`.
        store_per_image: whether image i is in store i, and read only if there is such a store.
        vectors: the names of ready vectors.
    """

    texts: Mapping[str, int] = field(default_factory=lambda: {"text": 1})
    texts_per_sequence: int = 1
    images: int = 1
    store_per_image: bool = False
    vectors: tuple[str, ...] = ()


class RegionStore(Protocol):
    """The regions of some images, which are numbered from 0.

    Attributes:
        counts: [images], how many regions each has.
    """

    manifest: Manifest
    counts: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """Return [images, 2]: width and height in pixels, or 0 where they are unknown."""

    def views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        """Return the array `name`, such as "features", of each of these images."""

    def key(self, row: int) -> str:
        """Return an image's name."""


class Dataset(Protocol):
    """A table of examples, with the wordpieces of their texts and the regions of their images.

    Attributes:
        encoder: None where only ready vectors are read.
        embedders: each makes a vector of every example's text, which batches have by that name.
    """

    columns: list[str]
    required: RequiredColumns
    encoder: TextEncoder | None
    embedders: dict[str, Embedder]

    @property
    def store(self) -> RegionStore: ...

    @property
    def wordpieces(self) -> Wordpieces: ...

    def column(self, name: str, rows: np.ndarray) -> pa.Array:
        """Return these rows of a column. One that the table lacks is all null."""

    def find_images(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, images of each], as rows of `store`."""

    def refuse(self, rows: np.ndarray, problem: str, remedy: str, kind: str = ...) -> None:
        """Raise an error that names these rows, if there are any."""

    def cached(self, rows: np.ndarray, facts: object, build: Callable[[], Arrays]) -> Arrays:
        """Return `build()`: arrays [rows, k] that depend only on these rows and on `facts`."""


class MemoryStore:
    """A `RegionStore` whose regions are in memory."""

    def __init__(self, regions: Sequence[Regions]) -> None:
        self._regions = regions
        width = regions[0].features.shape[1] if regions else 0
        self.manifest = Manifest(detector={}, feature_size=width, num_classes=0)
        self.counts = np.array([len(image.features) for image in regions], np.int64)
        self.sizes = np.array([(image.width, image.height) for image in regions])

    def __str__(self) -> str:
        return "the given features"

    def views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        return [getattr(self._regions[row], name) for row in rows.tolist()]

    def key(self, row: int) -> str:
        return f"image {row}"


class MemoryData:
    """A `Dataset` in memory, such as the examples given to a predictor.

    Texts are checked at once. Regions take long to find, so they follow in `set_images`.

    Args:
        table: has the column names of an example table.
        place: names a row in an error.
        keep_masks: whether "[MASK]" in a text is the mask token.
    """

    def __init__(
        self,
        table: pa.Table,
        required: RequiredColumns,
        encoder: TextEncoder | None,
        place: Callable[[int], str],
        keep_masks: bool = False,
    ) -> None:
        self.table, self.required, self.encoder, self.place = table, required, encoder, place
        self.columns: list[str] = table.column_names
        self.embedders: dict[str, Embedder] = {}
        self.all_rows = np.arange(len(table))
        self.set_images(MemoryStore([]), np.zeros((len(table), 0), np.int64))
        if not encoder:
            return
        self.wordpieces = encoder.encode_table(table.select(list(required.texts)), keep_masks)
        has_words = self.wordpieces.lengths.all(1)
        self.refuse(self.all_rows[~has_words], "have no words", "Give each text some.")
        if len(rows := np.flatnonzero(self.wordpieces.mostly(encoder.tokenizer.unk_token_id))):
            summary = f"{len(rows):,} of the {len(table):,} inputs"
            logger.warning(UNKNOWN_WORDS, f"{summary} (the first is {place(int(rows[0]))})")

    def __str__(self) -> str:
        return "the input"

    def set_images(self, store: RegionStore, images: np.ndarray) -> None:
        """Give each example its `images` [rows, images of each], which are rows of `store`."""
        self.store, self._images = store, images

    def column(self, name: str, rows: np.ndarray) -> pa.Array:
        if name not in self.columns:
            return pa.nulls(len(rows))
        return self.table[name].take(rows).combine_chunks()

    def find_images(self, rows: np.ndarray) -> np.ndarray:
        return self._images[rows]

    def refuse(self, rows: np.ndarray, problem: str, remedy: str, kind: str = "") -> None:
        if len(rows):
            places = list(map(self.place, np.sort(rows)[:MAX_LISTED].tolist()))
            raise UniterError(f"Some inputs {problem}. {remedy}\n{listed(places, len(rows))}")

    def cached(self, rows: np.ndarray, facts: object, build: Callable[[], Arrays]) -> Arrays:
        """Build the arrays anew, because a caller's examples are never written to the cache."""
        return build()


def listed(problems: Sequence[str], count: int | None = None) -> str:
    """Return the first few problems, a line each. `count` is the total, if these are not all."""
    rest = (count or len(problems)) - MAX_LISTED
    lines = [*problems[:MAX_LISTED], *[f"and {rest:,} more"] * (rest > 0)]
    return "\n".join(f"  {line}" for line in lines)
