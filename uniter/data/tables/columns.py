"""Finding the wanted columns among a table's headings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from uniter.errors import UniterError


@dataclass(frozen=True)
class Column:
    """A wanted column. In a file, its heading is `name`, or failing that one of the `aliases`.

    A name with `*` in it stands for all the headings that it fits, each under its own name.
    """

    name: str
    aliases: tuple[str, ...] = ()
    required: bool = True


class ColumnFinder:
    """Finds the wanted columns among a table's headings, ignoring case, spaces and punctuation."""

    def __init__(self, columns: Sequence[Column], mapping: Mapping[str, str]) -> None:
        self.required = {column.name for column in columns if column.required}
        names = [column.name for column in columns]
        self.optional = set(names) - self.required
        if unknown := sorted(mapping.keys() - names):
            raise UniterError(f"There is no column {unknown[0]!r} to map. Choose from {names}.")
        claimed = set(map(_plain, mapping.values()))
        self.wanted: dict[str, Column] = {}
        for column in columns:
            if heading := mapping.get(column.name):
                self.wanted[column.name] = Column(heading)
            elif column.required or not (column.name in mapping or column.name in claimed):
                aliases = tuple(alias for alias in column.aliases if _plain(alias) not in claimed)
                self.wanted[column.name] = replace(column, aliases=aliases)

    def found(self, headings: Sequence[str]) -> float:
        """The fraction of the required columns that are there, or of the others if none is."""
        columns = [c for c in self.wanted.values() if c.required] or self.wanted.values()
        return sum(bool(_fits(column, headings)) for column in columns) / len(columns)

    def accepts(self, headings: Sequence[str]) -> bool:
        return self.found(headings) == 1 if self.required else self.found(headings) > 0

    def positions(self, place: str, headings: Sequence[str]) -> dict[str, int]:
        """Where each wanted column is. `place` names the header in an error."""
        positions: dict[str, int] = {}
        for name, column in self.wanted.items():
            fits = _fits(column, headings)
            if fits and "*" in column.name:
                positions |= {headings[at]: at for at in fits}
            elif len(fits) == 1:
                positions[name] = fits[0]
            elif fits or column.required:
                shown = [headings[at] for at in fits] or list(headings[:20])
                problem = "several columns could be" if fits else "no column is headed"
                raise UniterError(
                    f"{place}: {problem} {column.name!r}: found {shown}. "
                    f"Head one column so, or choose one with --column {name}=HEADING."
                )
        return positions


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _natural_order(heading: str) -> list[str | int]:
    """Puts x2 before x10. Files that order their columns differently then read alike."""
    parts = re.split(r"(\d+)", heading.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def _fits(column: Column, headings: Sequence[str]) -> list[int]:
    if "*" in column.name:
        pattern = column.name.casefold()
        fits = (i for i, text in enumerate(headings) if fnmatchcase(text.casefold(), pattern))
        return sorted(fits, key=lambda at: _natural_order(headings[at]))
    plain = list(map(_plain, headings))
    for names in ({_plain(column.name)}, set(map(_plain, column.aliases))):
        if positions := [at for at, heading in enumerate(plain) if heading in names]:
            return positions
    return []
