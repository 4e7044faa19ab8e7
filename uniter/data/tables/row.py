"""Reads a row's cells as texts, numbers and lists, and names the row if they are not."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from uniter.data.tables.notation import Notation, separator_in, split_list, unbracketed
from uniter.errors import UniterError

# A text may start with a bracket too, as "[person_0] waves" does.
_STARTS_A_LIST = re.compile(r"""\[\s*[]["'{\d-]""")
_LOOKS_NESTED = re.compile(r"""\[\s*\]|\[[\s[{]*["'].*["'}\]]\s*\]|\{\s*["'].*:.*\}""", re.DOTALL)
_QUOTED = re.compile(r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(?P<gap>\s*(?=['"]))?""")
# Where an object holds its text: in Label Studio, VizWiz, COCO and Hugging Face's images.
_TEXT_KEYS = ("choices", "answer", "caption", "raw", "text", "label", "labels", "path")
_NO_OTHER_ROWS = Notation()


class Row:
    """A row's values by column name: text, or whatever else the source's cells can hold.

    Attributes:
        place: names the file and the line, for errors.
        line: the number of the line or row, from 1.
    """

    def __init__(
        self, place: str, values: dict[str, Any], line: int = 0, notation: Notation = _NO_OTHER_ROWS
    ) -> None:
        self.place, self.values, self.line = place, values, line
        self._notation = notation

    def __getitem__(self, name: str) -> Any:
        if name not in self.values:
            raise UniterError(f"{self.place} has no {name!r}. Is this the right file and format?")
        return self.values[name]

    def error(self, problem: str) -> UniterError:
        return UniterError(f"{self.place}: {problem}")

    def replacing(self, name: str, value: Any) -> "Row":
        return Row(self.place, self.values | {name: value}, self.line, self._notation)

    def has(self, name: str) -> bool:
        return as_text(self.values.get(name)) != ""

    def is_list(self, name: str) -> bool:
        value = self[name]
        return isinstance(value, list) or bool(_STARTS_A_LIST.match(str(value).lstrip()))

    def is_nested(self, name: str) -> bool:
        """Tell whether the cell holds an object or a list of texts, perhaps written out as text."""
        value = self[name]
        if isinstance(value, str):
            return bool(_LOOKS_NESTED.fullmatch(value.strip()))
        return isinstance(value, list | dict)

    def plain(self, name: str) -> str:
        """Return the cell's text if it needs no parsing or checking, as is usual. Else ""."""
        if type(value := self.values.get(name)) is int:
            return str(value)
        text = value.strip() if type(value) is str else ""
        return text if text[:1] not in "[{" and (text.isascii() or text.isprintable()) else ""

    def text(self, name: str) -> str:
        return self.plain(name) or self.checked_text(name, self[name])

    def single(self, name: str) -> str:
        """Return a name or label, which an annotation tool may wrap in a list or an object."""
        if plain := self.plain(name):
            return plain
        value = text = as_text(self[name])
        if isinstance(value, bytes) or value == {"path": None}:
            raise self.error(
                f"the {name} is stored in the table, but not as a photo's file. Give the bytes of "
                "a JPEG, a PNG or the like, or the file's name."
            )
        if isinstance(text, str) and text[:1] in "[{":
            value = self.items(name) if self.is_nested(name) else _parsed(text)
        if not isinstance(value, list | dict):
            return self.checked_text(name, text)
        if len(texts := self.texts(name)) != 1:
            raise self.error(
                f"the {name} is a list of {len(texts)}: {texts[:5]}. Give one. For several labels, "
                "the format is `multilabel`."
            )
        return texts[0]

    def number(self, name: str) -> float:
        return self._number(name, self[name])

    def integer(self, name: str, minimum: int = 0, maximum: int = 2**31 - 1) -> int:
        number = self.number(name)
        if not (number.is_integer() and minimum <= number <= maximum):
            raise self.error(
                f"the {name} is {self[name]}. Give a whole number from {minimum} to {maximum:,}."
            )
        return int(number)

    def choice[Value](self, name: str, spellings: Mapping[str, Value]) -> Value:
        """Look the cell up in `spellings`, whose keys are lowercase, whatever its case."""
        if (text := self.single(name)).lower() not in spellings:
            raise self.error(f"the {name} is {text!r}. Write one of {', '.join(spellings)}.")
        return spellings[text.lower()]

    def items(self, name: str) -> list[Any]:
        """Return a list, written as in JSON or Python, or with `|` between its items."""
        value = as_text(self[name])
        if isinstance(value, str):
            if not (self.is_list(name) or self.is_nested(name)):
                return [item for item in value.split("|") if item.strip()]
            if (value := _parsed(value)) is None:
                raise self.error(
                    f'the {name} {self[name][:80]} is not a JSON list. Write ["a", "b"] or a|b.'
                )
        return value if isinstance(value, list) else [value]

    def texts(self, name: str) -> list[str]:
        return self.checked_texts(f"item in {name}", self.items(name))

    def tags(self, name: str) -> list[str]:
        """Return `texts`, but split at commas and the like too, if the whole column does so."""
        text = as_text(self[name])
        if not isinstance(text, str) or self.is_list(name) or self.is_nested(name):
            return self.texts(name)
        if (inner := unbracketed(text)) != text:
            if (items := _parsed(f"[{inner}]")) is not None and (
                inner[:1] in "'\"" or "," in inner
            ):
                return self.checked_texts(name, items)
            if separator_in(inner):
                return self.checked_texts(name, split_list(inner))
        if (separator := separator_in(text)) in ("", "|"):
            return self.texts(name)
        if separator != separator_in("".join(self._notation.separators(name))):
            raise self.error(
                f"{text!r} could be one label or several, as other rows separate theirs "
                "otherwise. Put | between labels, or write a JSON list."
            )
        return self.checked_texts(name, split_list(text))

    def numbers(self, name: str, count: int) -> list[float]:
        """Return `count` numbers, which may also be written (1, 2), 1;2 or [1 2]."""
        if isinstance(text := self[name], str) and _parsed(text) is None:
            text = unbracketed(text.strip())
            items = split_list(text) if separator_in(text) else text.split()
        else:
            items = self.items(name)
        return self.checked_numbers(name, items, count)

    def checked_text(self, name: str, value: Any) -> str:
        text = as_text(value)
        if not isinstance(text, str) or not text:
            problem = "is empty" if text == "" else f"is not a single text, but {str(text)[:80]}"
            raise self.error(f"the {name} {problem}. Correct it, or delete the row.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"the {name} has half a character, {text[error.start]!r}. Delete it."
            ) from error
        return text

    def checked_texts(self, name: str, items: list[Any]) -> list[str]:
        """Return the items as texts. An item may be an object with its text under a usual key."""
        texts = []
        for item in items:
            keys = [key for key in _TEXT_KEYS if key in item] if isinstance(item, dict) else []
            value = item[keys[0]] if len(keys) == 1 else item
            values = value if len(keys) == 1 and isinstance(value, list) else [value]
            texts += [self.checked_text(name, value) for value in values]
        return texts

    def checked_numbers(self, name: str, items: Any, count: int) -> list[float]:
        if not isinstance(items, list) or len(items) != count:
            raise self.error(
                f"the {name} is {str(items)[:80]}. Give {count} numbers, as a JSON list or with | "
                "between them."
            )
        return [self._number(f"item in {name}", item) for item in items]

    def _number(self, name: str, value: Any) -> float:
        if isinstance(value, float | Decimal):
            number = float(value)
        else:
            text = self.checked_text(name, value)
            try:
                number = self._notation.number(name, text)
            except UniterError:
                raise
            except ValueError as error:
                raise self.error(f"the {name} is {text!r}. {error}") from None
        if not math.isfinite(number):
            raise self.error(f"the {name} is {str(value)!r}. Write a finite number.")
        return number


def as_text(value: Any) -> Any:
    """Return a value as a CSV cell would hold it. Other values, such as lists, stay as they are."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float | Decimal):
        if math.isnan(value):
            return ""
        # Spreadsheets hold 12 as 12.0, and so does pandas when its column has gaps.
        value = int(value) if float(value).is_integer() else float(value)
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, date | time | timedelta | UUID):
        return str(value)
    return "" if value is None else value


def is_empty(cells: Iterable[Any]) -> bool:
    for cell in cells:  # noqa: SIM110 (a generator is slower, and this runs for every row)
        if as_text(cell) != "":
            return False
    return True


def _parsed(text: str) -> Any:
    """Parse JSON, or a list or dict as Python and NumPy print it. Return None if that fails."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # Python would read NumPy's ['a' 'b'] as ['ab'], and SQL's ['it''s'] as ['its'].
    text = _QUOTED.sub(lambda match: match[0] + {None: "", "": "?"}.get(match["gap"], ","), text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
        if isinstance(value, list | dict):
            return value
    return None
