"""Examples that a caller gives, in the form in which tasks read a table and its stores."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from uniter.data.example_data import ExampleData, RequiredColumns
from uniter.data.examples import ROWS_PER_BATCH, VECTOR_PREFIX
from uniter.data.store import FeatureStore, Manifest, Regions
from uniter.data.store.union import StoreUnion
from uniter.data.vectors import VectorColumn
from uniter.errors import UniterError
from uniter.inference.text import UNKNOWN_WORDS, TextEncoder
from uniter.model.config import UniterConfig

logger = logging.getLogger(__name__)

PROBLEMS_SHOWN = 10

Example = Mapping[str, Any]
Arrays = dict[str, np.ndarray]


class MemoryStore(FeatureStore):
    """Regions that were never written."""

    def __init__(self, regions: Sequence[Regions]) -> None:
        self._regions, self.folder = regions, Path("the given features")
        width = regions[0].features.shape[1]
        self.manifest = Manifest(detector={}, feature_size=width, num_classes=0)
        self.keys = pa.chunked_array([[f"image {row}" for row in range(len(regions))]])
        self.counts = np.array([len(each.features) for each in regions])
        self.sizes = np.array([(each.width, each.height) for each in regions])

    def __len__(self) -> int:
        return len(self._regions)

    def __getitem__(self, row: int) -> Regions:
        return self._regions[row]

    def views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        return [getattr(self._regions[row], name) for row in rows.tolist()]


class GivenData(ExampleData):
    """Texts and vectors are checked at once. Images take long, and follow in `set_images`.

    Args:
        columns: by the names that they have in an example table.
        place: names a row in an error.
    """

    def __init__(
        self,
        columns: Mapping[str, pa.Array],
        config: UniterConfig,
        required: RequiredColumns,
        encoder: TextEncoder | None,
        place: Callable[[int], str],
        keep_masks: bool = False,
    ) -> None:
        self.columns, self.required = list(columns), required
        self._columns, self.place = columns, place
        self.all_rows = np.arange(len(next(iter(columns.values()))))
        self.set_images([], np.zeros((len(self.all_rows), 0), np.int64))
        for each in (config.fusion or {}).get("vectors", []):
            name, width = each["name"], len(each["mean"])
            if (found := VectorColumn(self, name, self.all_rows).width) != width:
                raise UniterError(
                    f"This model needs the vector {name!r} {width} wide, not {found}."
                )
        if encoder:
            self.tokenizer, self.vocabulary = encoder.tokenizer, encoder.vocabulary
            self.wordpieces = encoder.wordpieces([columns[n] for n in required.texts], keep_masks)
            has_words = self.wordpieces.lengths.all(1)
            self.refuse(self.all_rows[~has_words], "have no words", "Give each text some.")
            if len(rows := np.flatnonzero(self.wordpieces.mostly(self.tokenizer.unk_token_id))):
                share = f"{len(rows):,} of the {len(self.all_rows):,} inputs"
                logger.warning(UNKNOWN_WORDS, f"{share} (the first is {place(int(rows[0]))})")

    def __str__(self) -> str:
        return "the input"

    def shared(self, rows: np.ndarray, facts: object, build: Callable[[], Arrays]) -> Arrays:
        """Nothing of these examples goes to the cache."""
        return build()

    def set_images(self, stores: Sequence[FeatureStore], images: np.ndarray) -> None:
        """`images` [rows, images of each] are rows of the stores, laid end to end."""
        self.store, self._images = StoreUnion(stores), images

    def find_images(self, rows: np.ndarray) -> np.ndarray:
        return self._images[rows]

    def column(self, name: str, rows: np.ndarray) -> pa.Array:
        return self._columns[name].take(rows) if name in self._columns else pa.nulls(len(rows))

    def refuse(self, rows: np.ndarray, problem: str, remedy: str, kind: str = "") -> None:
        if len(rows):
            places = list(map(self.place, np.sort(rows)[:PROBLEMS_SHOWN].tolist()))
            raise UniterError(f"Some inputs {problem}. {remedy}\n{listed(places, len(rows))}")

    def records(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Each row's values in those of these columns that there are."""
        table = pa.table({name: self._columns[name] for name in names if name in self._columns})
        for batch in table.to_batches(ROWS_PER_BATCH):
            yield from batch.to_pylist()


def listed(problems: Sequence[str], count: int | None = None) -> str:
    """The first few, each on a line. `count` is how many there are, if these are not all."""
    rest = (count or len(problems)) - PROBLEMS_SHOWN
    lines = [*problems[:PROBLEMS_SHOWN], *[f"and {rest:,} more"] * (rest > 0)]
    return "\n".join(f"  {line}" for line in lines)


def given_columns(examples: Sequence[Example], required: RequiredColumns) -> dict[str, pa.Array]:
    """The texts and ready vectors of examples that come from Python."""
    columns = {}
    for name, count in required.texts.items():
        values = [example.get(name) for example in examples]
        for value in values:
            texts: Any = [value] if count == 1 else value if isinstance(value, list | tuple) else []
            if len(texts) != count or not all(isinstance(text, str) for text in texts):
                wanted = "a string" if count == 1 else f"a list of {count} strings"
                raise UniterError(f"This model needs {name}, as {wanted}.")
            if any(text != text.encode(errors="replace").decode() for text in texts):
                raise UniterError(f"The {name} is not valid Unicode. Give it as UTF-8.")
        columns[name] = pa.array(values)
    for name in required.vectors:
        steps = [_steps(name, (example.get("vectors") or {}).get(name)) for example in examples]
        columns[VECTOR_PREFIX + name] = pa.array(steps, pa.list_(pa.list_(pa.float32())))
    return columns


def _steps(name: str, vector: Any) -> list[np.ndarray]:
    problem = f"This model needs the vector {name!r}, as finite numbers [d] or [steps, d]."
    try:
        with np.errstate(over="ignore"):
            values = np.asarray(vector, np.float32)
    except (TypeError, ValueError) as error:
        raise UniterError(problem) from error
    if values.ndim not in (1, 2) or not np.isfinite(values).all():
        raise UniterError(problem)
    return list(np.atleast_2d(values))
