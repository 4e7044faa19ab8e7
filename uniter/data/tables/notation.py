"""How a table writes numbers and lists, for the cells that cannot be read alone."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

LIST_SEPARATORS = "|;,"

_MARKS = re.compile(
    r"""[-+]?
    (?: [1-9]\d{0,2} (?P<group>[.,'\u2019\s]) \d{3} (?: (?P=group) \d{3} )* | \d* )
    (?: (?!(?P=group)) (?P<decimal>[.,]) \d+ )?
    (?: [eE][-+]?\d+ )?""",
    re.VERBOSE,
)
# The typographic minus, and the full-width signs of East Asian keyboards.
_ASCII_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e", "--+.")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")


class Notation:
    """Looks at the other rows, and only once a cell needs it.

    Args:
        read: gives the cells of all rows anew.
    """

    def __init__(self, read: Callable[[], Iterable[dict[str, Any]]] = tuple) -> None:
        self._read = read
        self._separators: dict[str, set[str]] = {}

    def number(self, text: str) -> float:
        """Read 1,5 or 1.234,5 or 1 234.5. A ValueError has the remedy."""
        text = text if text.isascii() else text.translate(_ASCII_SIGNS)
        if ambiguous := _AMBIGUOUS.fullmatch(text):
            mark, decimal_marks = ambiguous["mark"], self._decimal_marks or {"."} & set(text)
            if len(decimal_marks) != 1:
                raise ValueError(
                    f"That could be {text.replace(mark, '')} or {text.replace(mark, '.')}, and the "
                    "other rows do not tell. Write the table's numbers without thousands "
                    "separators, and with decimal points."
                )
            return float(text.replace(mark, "." if mark in decimal_marks else ""))
        with suppress(ValueError):
            return float(text)
        if marks := _MARKS.fullmatch(text):
            with suppress(ValueError):
                return float(text.replace(marks["group"] or " ", "").replace(",", "."))
        raise ValueError("Write a finite number such as -1234.5, with no unit.")

    def separators(self, name: str) -> set[str]:
        """What separates items in a column's cells: in each, the first of `LIST_SEPARATORS`."""
        if name not in self._separators:
            cells = (row.get(name) for row in self._read())
            texts = (cell for cell in cells if isinstance(cell, str) and cell[:1] not in "[{")
            self._separators[name] = set(map(separator_in, texts)) - {""}
        return self._separators[name]

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks of the numbers that can be read in one way only."""
        found = set()
        for row in self._read():
            for cell in row.values():
                text = cell.strip().lstrip("\N{MINUS SIGN}") if isinstance(cell, str) else ""
                if (marks := _MARKS.fullmatch(text)) and not _AMBIGUOUS.fullmatch(text):
                    found.add(marks["decimal"] or {".": ",", ",": "."}.get(marks["group"], ""))
        return found - {""}


def separator_in(text: str) -> str:
    return next((separator for separator in LIST_SEPARATORS if separator in text), "")
