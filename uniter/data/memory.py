"""The `Dataset` of examples that are in memory, such as those given to a predictor."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from uniter.data.dataset import Arrays, RegionStore, RequiredColumns
from uniter.data.store import Manifest, Regions
from uniter.data.tokens import UNKNOWN_WORDS, TextEncoder
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

MAX_LISTED = 10


class MemoryStore:
    """A `RegionStore` of regions that were never written."""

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
    """Texts are checked at once. Regions take long to find, so they follow in `set_images`.

    Args:
        table: with the column names of an example table.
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
        self.all_rows = np.arange(len(table))
        self.set_images(MemoryStore([]), np.zeros((len(table), 0), np.int64))
        if not encoder:
            return
        self.wordpieces = encoder.encode_table(table.select(list(required.texts)), keep_masks)
        has_words = self.wordpieces.lengths.all(1)
        self.refuse(self.all_rows[~has_words], "have no words", "Give each text some.")
        if len(rows := np.flatnonzero(self.wordpieces.mostly(encoder.tokenizer.unk_token_id))):
            which = f"{len(rows):,} of the {len(table):,} inputs"
            logger.warning(UNKNOWN_WORDS, f"{which} (the first is {place(int(rows[0]))})")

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
        """Nothing of a caller's examples is written to the cache."""
        return build()


def listed(problems: Sequence[str], count: int | None = None) -> str:
    """Return the first few problems, a line each. `count` is the total, if these are not all."""
    rest = (count or len(problems)) - MAX_LISTED
    lines = [*problems[:MAX_LISTED], *[f"and {rest:,} more"] * (rest > 0)]
    return "\n".join(f"  {line}" for line in lines)
