"""Works out how a table writes numbers and lists, for cells that cannot be read alone."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

# In the order in which they count. The full-width ones are those of East Asian keyboards.
LIST_SEPARATORS = "|\n;\uff1b,\uff0c\u3001"

_MARKS = re.compile(
    r"""[-+]?
    (?: [1-9]\d{0,2} (?P<group>[.,'\u2019\s]) \d{3} (?: (?P=group) \d{3} )* | \d* )
    (?: (?!(?P=group)) (?P<decimal>[.,]) \d+ )?
    (?: [eE][-+]?\d+ )?""",
    re.VERBOSE,
)
# The typographic minus, and the full-width signs of East Asian keyboards.
_ASCII_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e", "--+.")
# As accountants write them: (2.25) and 2.25-.
_NEGATIVE = re.compile(r"\((\d.*)\)|(\d.*)-")
_IN_BRACKETS = re.compile(r"\([^()]*\)|\[[^][]*\]|\{[^{}]*\}|\uff08[^\uff08\uff09]*\uff09")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")


class Notation:
    """A table's decimal marks and list separators, read from all rows once a cell needs them.

    Args:
        read: gives the cells of all rows anew.
    """

    def __init__(self, read: Callable[[], Iterable[dict[str, Any]]] = tuple) -> None:
        self._read = read
        self._separators: dict[str, set[str]] = {}

    def number(self, name: str, text: str) -> float:
        """Read 1,5 or 1.234,5 or 1 234.5 in a column. A ValueError has the remedy."""
        text = _plain_number(text)
        if ambiguous := _AMBIGUOUS.fullmatch(text):
            mark, marks_of = ambiguous["mark"], self._decimal_marks
            decimal_marks = (
                marks_of.get(name) or set().union(*marks_of.values()) or {"."} & set(text)
            )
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
        """Return the separators that a column's cells use, as `separator_in` finds them."""
        if name not in self._separators:
            cells = (row.get(name) for row in self._read())
            texts = (cell for cell in cells if isinstance(cell, str) and cell[:1] not in "[{")
            self._separators[name] = set(map(separator_in, texts)) - {""}
        return self._separators[name]

    @cached_property
    def _decimal_marks(self) -> dict[str, set[str]]:
        """Return, for each column of numbers, the decimal marks of its unambiguous cells."""
        marks_of, texts = defaultdict[str, set[str]](set), set()
        for row in self._read():
            for name, cell in row.items():
                text = _plain_number(cell.strip()) if isinstance(cell, str) else ""
                if not (marks := _MARKS.fullmatch(text)):
                    texts.add(name)
                elif not _AMBIGUOUS.fullmatch(text):
                    marks_of[name].update(
                        marks["decimal"] or {".": ",", ",": "."}.get(marks["group"], "")
                    )
        return {name: marks for name, marks in marks_of.items() if name not in texts}


def is_number(text: str) -> bool:
    return any(map(str.isdigit, text)) and bool(_MARKS.fullmatch(_plain_number(text)))


def separator_in(text: str) -> str:
    """Return the first of `LIST_SEPARATORS` that the text has outside brackets, or ""."""
    return next((mark for mark in LIST_SEPARATORS if mark in text and mark in _masked(text)), "")


def split_list(text: str) -> list[str]:
    """Split a text at its separator, but not inside brackets."""
    if not (separator := separator_in(text)):
        return [text]
    items, start = [], 0
    for part in _masked(text).split(separator):
        items.append(text[start : start + len(part)])
        start += len(part) + 1
    return [item for item in items if item.strip()]


def unbracketed(text: str) -> str:
    """Return the inside of [a, b], (a, b) or {a, b}. Any other text stays as it is."""
    return text[1:-1].strip() if _IN_BRACKETS.fullmatch(text) else text


def _masked(text: str) -> str:
    return _IN_BRACKETS.sub(lambda match: " " * len(match[0]), text)


def _plain_number(text: str) -> str:
    text = text if text.isascii() else text.translate(_ASCII_SIGNS)
    negative = text.endswith((")", "-")) and _NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text
