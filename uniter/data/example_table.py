"""Reading the rows and columns of an example table that a run needs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.data.examples import canonical_split, examples_path, open_examples
from uniter.errors import UniterError


class ExampleTable:
    def __init__(self, examples: Path) -> None:
        self.path = examples_path(examples)
        self._file = open_examples(self.path)
        self.columns: list[str] = self._file.schema_arrow.names
        self._splits = self._file.read(["split"])[0]
        self.splits: list[str] = sorted(pc.unique(self._splits).to_pylist())

    def rows(self, splits: str | Sequence[str]) -> np.ndarray:
        names = [canonical_split(s) for s in ([splits] if isinstance(splits, str) else splits)]
        if absent := [name for name in names if name not in self.splits]:
            raise UniterError(
                f"{self.path} has no split named {absent[0]!r}. "
                f"Use one of: {', '.join(self.splits)}."
            )
        return np.flatnonzero(pc.is_in(self._splits, pa.array(names)))

    def column(self, name: str, rows: np.ndarray) -> pa.Array:
        """A column that the table lacks is all null."""
        if name not in self.columns:
            return pa.nulls(len(rows))
        return self._file.read([name])[0].take(rows).combine_chunks()

    def refuse(self, rows: np.ndarray, problem: str, remedy: str) -> None:
        """Raise an error about these rows, if there are any."""
        if len(rows):
            [first], [images] = (self.column(n, rows[:1]).to_pylist() for n in ("id", "images"))
            raise UniterError(
                f"{len(rows):,} of the examples in {self.path} {problem}. The first has the id "
                f"{first!r} and the image {', '.join(images)}. {remedy}"
            )
