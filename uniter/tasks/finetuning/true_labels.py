"""A table's column of labels, as numbers."""

import numpy as np
import pyarrow as pa

from uniter.batch import ranges, starts_of
from uniter.tasks.finetuning.labels import Key


class TrueLabels:
    """Each example's labels, once each however they are spelled, laid end to end.

    Attributes:
        names: the model's labels, then those that only the table has.
        numbers: places in `names`.
        starts, counts: [examples], of each one's numbers.
        twins: pairs of the model's labels that are spellings of one, the later one first.
    """

    def __init__(self, column: pa.Array, model_labels: list[str], key: Key) -> None:
        labels, owners = flatten(column)
        encoded = labels.dictionary_encode()
        numbers: dict[str, int] = {}
        firsts = [numbers.setdefault(key(name), n) for n, name in enumerate(model_labels)]
        self.twins = [(number, first) for number, first in enumerate(firsts) if number != first]
        self.names, by_spelling = list(model_labels), []
        for spelling in encoded.dictionary.to_pylist():
            by_spelling.append(numbers.setdefault(key(spelling), len(self.names)))
            if by_spelling[-1] == len(self.names):
                self.names.append(spelling)
        found = np.array(by_spelling, np.int64)[encoded.indices.to_numpy()]
        owners, self.numbers = np.divmod(
            np.unique(owners * len(self.names) + found), len(self.names)
        )
        self.counts = np.bincount(owners, minlength=len(column))
        self.starts = starts_of(self.counts)

    def of(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each label's place in `examples`, and its number."""
        counts = self.counts[examples]
        owners = np.arange(len(examples)).repeat(counts)
        return owners, self.numbers[ranges(self.starts[examples], counts)]


def flatten(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the labels in a column of single ones or of lists, and the row of each."""
    if pa.types.is_list(column.type):
        counts = np.asarray(column.value_lengths().fill_null(0))
        return column.flatten(), np.arange(len(column)).repeat(counts)
    return column.drop_null().cast(pa.string()), np.flatnonzero(np.asarray(column.is_valid()))
