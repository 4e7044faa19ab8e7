"""What a check found, and collecting all of it."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Self

from uniter.data.examples import BadExamples
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

SHOWN = 5  # examples of a finding

Severity = Literal["fault", "warning"]


@dataclass(frozen=True)
class Finding:
    """A fault stops a run, and a warning does not.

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
    def of(cls, error: UniterError | OSError, kind: str, file: object) -> Self:
        """An error's message has its remedy."""
        if not isinstance(error, BadExamples):
            return cls("fault", kind, str(file), str(error))
        table, count = error.table, len(error.rows)
        problem, examples = f"{count:,} examples {error.problem}.", table.names(error.rows[:SHOWN])
        return cls("fault", error.kind, str(table), problem, error.remedy, count, examples)

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.kind} in {self.file}", self.problem]
        lines += [f"First: {'; '.join(self.examples)}"] if self.examples else []
        return "\n  ".join(filter(None, [*lines, self.remedy]))


class Findings(list[Finding]):
    def add(self, findings: Iterable[Finding]) -> None:
        """Checks overlap, and each problem is listed once."""
        for finding in findings:
            # An error's message names its file, whatever the check that met it was looking at.
            is_error = not finding.remedy
            if not any(f == finding or (is_error and f.problem == finding.problem) for f in self):
                self.append(finding)

    @contextmanager
    def catching(self, kind: str, file: object) -> Iterator[None]:
        """An error ends the block, and becomes a finding."""
        try:
            yield
        except (UniterError, OSError) as error:
            self.add([Finding.of(error, kind, file)])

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
