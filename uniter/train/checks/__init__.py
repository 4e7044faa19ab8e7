"""Checks of a run's model and data, and the findings that they all report.

`report.check` is `uniter check`. Every run makes the quick checks, in `RunInputs.preflight`.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from uniter.data.examples import BadExamples, ExampleTable
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

MAX_SHOWN = 5  # examples of a finding

Severity = Literal["fault", "warning"]


@dataclass(frozen=True)
class Finding:
    """A problem with a file. A fault stops a run, and a warning does not.

    Attributes:
        kind: a fixed name, for scripts.
        examples: the first few of the `count` things that are affected.
    """

    severity: Severity
    kind: str
    file: str
    problem: str
    remedy: str = ""
    count: int = 1
    examples: list[str] = field(default_factory=list)

    @classmethod
    def of_rows(
        cls,
        severity: Severity,
        kind: str,
        table: ExampleTable,
        rows: np.ndarray,
        problem: str,
        remedy: str,
    ) -> Self:
        """Describe some rows of a table. `problem` is the sentence that follows their number."""
        problem, names = f"{len(rows):,} {problem}.", table.names(rows[:MAX_SHOWN])
        return cls(severity, kind, str(table), problem, remedy, len(rows), names)

    @classmethod
    def of_error(cls, error: UniterError | OSError, kind: str, file: object) -> Self:
        """Describe an error as a fault. Bad examples bring their own kind and file."""
        if not isinstance(error, BadExamples):
            return cls("fault", kind, str(file), str(error))
        problem = f"examples {error.problem}"
        return cls.of_rows("fault", error.kind, error.table, error.rows, problem, error.remedy)

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.kind} in {self.file}", self.problem]
        lines += [f"First: {'; '.join(self.examples)}"] if self.examples else []
        return "\n  ".join(filter(None, [*lines, self.remedy]))


class Findings(list[Finding]):
    """A list that holds each problem once, although checks overlap."""

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            # An error's message names its file, whatever the check that met it was looking at.
            is_error = not finding.remedy
            if not any(f == finding or (is_error and f.problem == finding.problem) for f in self):
                self.append(finding)

    @contextmanager
    def catching(self, kind: str, file: object) -> Iterator[None]:
        """Record an error that ends the block as a fault, and go on."""
        try:
            yield
        except (UniterError, OSError) as error:
            self.add([Finding.of_error(error, kind, file)])

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self if finding.severity == "fault"]

    def enforce(self) -> None:
        """Log the warnings, and raise the faults."""
        for finding in self:
            if finding.severity == "warning":
                logger.warning("%s", finding)
        if self.faults:
            listed = "\n".join(map(str, self.faults))
            raise UniterError(f"The run cannot start. `uniter check` looks further.\n{listed}")


def flag_examples(
    table: ExampleTable,
    rows: np.ndarray,
    split: str,
    is_affected: np.ndarray,
    severity: Severity,
    kind: str,
    what: str,
    remedy: str,
) -> Iterator[Finding]:
    """Yield a finding if any of a split's `rows` have `what`, as `is_affected` [rows] tells."""
    if is_affected.any():
        problem = f"of the {len(rows):,} examples in {split} have {what}"
        yield Finding.of_rows(severity, kind, table, np.sort(rows[is_affected]), problem, remedy)
