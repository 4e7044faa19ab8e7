"""What a task reads, whether it is on disk (`ExampleData`) or in memory (`MemoryData`)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from uniter.data.store import Manifest
from uniter.data.tokens import TextEncoder, Wordpieces

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class RequiredColumns:
    """What a task reads of each example.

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
        """[images, 2]: width and height in pixels, or 0 where they are unknown."""

    def views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        """Return the array `name`, such as "features", of each of these images."""

    def key(self, row: int) -> str:
        """Return an image's name."""


class Dataset(Protocol):
    """A table of examples, with the wordpieces of their texts and the regions of their images.

    Attributes:
        encoder: None where only ready vectors are read.
    """

    columns: list[str]
    required: RequiredColumns
    encoder: TextEncoder | None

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
