"""Going on past bad examples, so that one pass finds all that a run would meet one by one."""

from collections.abc import Callable, Sequence

import numpy as np

from uniter.data.example_data import ExampleData
from uniter.data.examples import BadExamples
from uniter.errors import UniterError
from uniter.train.checks.findings import Finding, Findings


class Exhausted(UniterError):
    """Every example of a split has been found bad already."""


class SievedData(ExampleData):
    """Its splits lack the rows in `bad`."""

    def rows(self, splits: str | Sequence[str]) -> np.ndarray:
        rows = super().rows(splits)
        if not len(rows := rows[~np.isin(rows, self.bad)]):
            raise Exhausted
        return rows


def sieve[Result](attempt: Callable[[], Result], findings: Findings, file: object) -> Result | None:
    """Repeat `attempt` without the examples that it refuses. None if it fails for another cause."""
    while True:
        try:
            return attempt()
        except Exhausted:
            return None
        except (UniterError, OSError) as error:
            findings.add([Finding.of(error, "cannot-start", file)])
            if not (isinstance(error, BadExamples) and isinstance(error.table, SievedData)):
                return None
            if np.isin(error.rows, error.table.bad).all():
                return None
            error.table.bad = np.union1d(error.table.bad, error.rows)
