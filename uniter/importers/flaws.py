"""Leaving out the few flawed records that real downloads have."""

import logging
from pathlib import Path

from uniter.errors import UniterError
from uniter.importers.format import LeftOut

logger = logging.getLogger(__name__)

# More flaws than this number plus this share of the records mean a wrong file, format or option.
MAX_FLAWS, MAX_SHARE = 20, 0.1


class SourceError(UniterError):
    """A problem that shows in one record, but puts its whole source in doubt."""


class Flaws:
    """The flawed records of one source. Read each record in `with flaws:`, then call `report`.

    A `UniterError` in the block leaves that record out, unless it is a `SourceError` or such errors
    are the rule.
    """

    def __init__(self, source: Path) -> None:
        self._source = source
        self._records = self._flawed = 0
        self._first_errors: list[UniterError] = []

    def __enter__(self) -> None:
        self._records += 1

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, UniterError) or isinstance(error, SourceError):
            return False
        self._flawed += 1
        if len(self._first_errors) < MAX_FLAWS:
            self._first_errors.append(error)
        if self._flawed > MAX_FLAWS + MAX_SHARE * self._records:
            raise SourceError(
                f"{self._flawed:,} of the first {self._records:,} records of {self._source} are "
                f"flawed, which is too many to leave out. {self._first_errors[0]}"
            ) from error
        return True

    def report(self) -> int:
        """Name the first flaws and return their number, or raise one if no record was sound."""
        if self._flawed and self._flawed == self._records:
            raise self._first_errors[0]
        for error in self._first_errors:
            logger.warning("Left out: %s", error)
        if unnamed := self._flawed - len(self._first_errors):
            logger.warning("Left out %s more flawed records of %s.", f"{unnamed:,}", self._source)
        return self._flawed

    def left_out(self) -> list[LeftOut]:
        """Call `report`, and return what an importer yields for the flawed records."""
        return [LeftOut("their record is flawed")] * self.report()
