"""An example table's ready vectors, such as audio or metadata, which fusions take as inputs.

The column `vectors/NAME` holds one vector for each example, or a sequence of them.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from uniter.batch import Vectors, padded, ranges, starts_of
from uniter.data.dataset import Dataset
from uniter.data.examples import VECTOR_PREFIX
from uniter.errors import UniterError


def vector_names(table: Dataset) -> list[str]:
    return [c.removeprefix(VECTOR_PREFIX) for c in table.columns if c.startswith(VECTOR_PREFIX)]


class VectorColumn:
    """Some rows of one column, in memory. A lone vector is a sequence of length 1."""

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
        """The mean and deviation of each dimension, by which a model standardises its input."""
        deviation = self._values.std(0, dtype=np.float64)
        return {
            "mean": self._values.mean(0, dtype=np.float64).tolist(),
            "deviation": np.where(deviation > 0, deviation, 1).tolist(),
        }

    def take(self, examples: np.ndarray, rows: int) -> Vectors:
        """Padded to `rows` rows, and to the column's longest sequence."""
        lengths = self._lengths[examples]
        mask = np.arange(self._longest) < lengths[:, None]
        values = np.zeros((*mask.shape, self.width), np.float32)
        values[mask] = self._values[ranges(self._starts[examples], lengths)]
        return Vectors(padded(values, rows), padded(mask, rows))
