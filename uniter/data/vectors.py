"""The vectors that go with each example: a table's ready ones, or a frozen tower's of its text."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from uniter.batch import Vectors, padded, ranges, starts_of
from uniter.data.dataset import Dataset, MemoryData
from uniter.data.examples import VECTOR_PREFIX, ExampleTable
from uniter.errors import UniterError


def vector_names(table: Dataset | ExampleTable) -> list[str]:
    return [c.removeprefix(VECTOR_PREFIX) for c in table.columns if c.startswith(VECTOR_PREFIX)]


class VectorColumn:
    """Some rows of the column `vectors/NAME`, in memory: ready vectors such as audio or metadata.

    An example has one vector or a sequence of them. A lone vector is a sequence of length 1.
    """

    def __init__(self, table: Dataset, name: str, rows: np.ndarray) -> None:
        if name not in (names := vector_names(table)):
            raise UniterError(
                f"{table} has no vectors named {name!r}, only {names}. "
                f"Import them with `--vector {name}=HEADING`."
            )
        steps = table.column(VECTOR_PREFIX + name, rows)
        self._lengths = np.ones(len(rows), np.int64)
        if pa.types.is_list(steps.type.value_type):
            self._lengths = np.asarray(steps.value_lengths().fill_null(0), np.int64)
            steps = steps.flatten()
        table.refuse(rows[self._lengths == 0], f"have no {name} vectors", "Give each one or more.")
        widths = np.asarray(steps.value_lengths().fill_null(0))
        table.refuse(
            np.unique(rows.repeat(self._lengths)[(widths != widths[0]) | (widths == 0)]),
            f"have {name} vectors that are missing, or not {widths[0]} wide like the first",
            "Give them all one width.",
        )
        self._values = steps.flatten().to_numpy().reshape(len(steps), -1)
        self._starts, self._longest = starts_of(self._lengths), int(self._lengths.max())
        self.width: int = self._values.shape[1]

    def units(self) -> dict[str, Any]:
        """Return the mean and deviation of each dimension, which standardise a model's input."""
        deviation = self._values.std(0, dtype=np.float64)
        return {
            "mean": self._values.mean(0, dtype=np.float64).tolist(),
            "deviation": np.where(deviation > 0, deviation, 1).tolist(),
        }

    def take(self, examples: np.ndarray, rows: int) -> Vectors:
        """Return the examples' vectors, padded to `rows` rows and to the longest sequence."""
        lengths = self._lengths[examples]
        mask = np.arange(self._longest) < lengths[:, None]
        values = np.zeros((*mask.shape, self.width), np.float32)
        values[mask] = self._values[ranges(self._starts[examples], lengths)]
        return Vectors(padded(values, rows), padded(mask, rows))


class TextVectors:
    """The vectors that one of a data set's `embedders` makes of some rows' texts.

    A table on disk is read again and again, so all its rows are embedded at the first use. Examples
    in memory are predicted once, so they are embedded a batch at a time.
    """

    def __init__(self, data: Dataset, name: str, rows: np.ndarray) -> None:
        self._data, self._name, self._rows = data, name, rows

    def take(self, examples: np.ndarray, rows: int) -> Vectors:
        """Return the examples' vectors, padded to `rows` rows."""
        is_read_once = isinstance(self._data, MemoryData)
        values = self._embed(self._rows[examples]) if is_read_once else self._all[examples]
        return Vectors.of(padded(values, rows))

    @cached_property
    def _all(self) -> np.ndarray:
        return self._embed(self._rows)

    def _embed(self, rows: np.ndarray) -> np.ndarray:
        return self._data.embedders[self._name](tuple(self._data.column("text", rows).to_pylist()))
