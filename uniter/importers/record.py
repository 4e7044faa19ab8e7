"""A table's row or a JSON object, whose values are checked as they are read."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from uniter.data.tables import as_text
from uniter.errors import UniterError

Value = TypeVar("Value")

# A text may start with a bracket too, as "[person_0] waves" does.
_STARTS_A_LIST = re.compile(r"""\[\s*[]["'\d-]""")


class Record:
    """`place` names the file and the row or key, for errors."""

    def __init__(self, place: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise UniterError(f"{place} is not an object. Is this the right file and format?")
        self.place, self.values = place, values

    def __getitem__(self, name: str) -> Any:
        if name not in self.values:
            raise UniterError(f"{self.place} has no {name!r}. Is this the right file and format?")
        return self.values[name]

    def error(self, problem: str) -> UniterError:
        return UniterError(f"{self.place}: {problem}")

    def has(self, name: str) -> bool:
        return as_text(self.values.get(name)) != ""

    def is_empty(self, name: str) -> bool:
        """Unlike `has`, this requires the key."""
        return as_text(self[name]) == ""

    def is_list(self, name: str) -> bool:
        value = self[name]
        return isinstance(value, list) or bool(_STARTS_A_LIST.match(str(value)))

    def text(self, name: str) -> str:
        return self.checked_text(name, self[name])

    def number(self, name: str) -> float:
        return self._number(name, self[name])

    def integer(self, name: str, least: int = 0, most: int = 2**31 - 1) -> int:
        number = self.number(name)
        if not (number.is_integer() and least <= number <= most):
            raise self.error(
                f"the {name} is {self[name]}. Give a whole number from {least} to {most:,}."
            )
        return int(number)

    def choice(self, name: str, spellings: Mapping[str, Value]) -> Value:
        """The meaning of one of the lowercase `spellings`, written in any case."""
        if (text := self.text(name)).lower() not in spellings:
            raise self.error(f"the {name} is {text!r}. Write one of {', '.join(spellings)}.")
        return spellings[text.lower()]

    def items(self, name: str) -> list[Any]:
        """A list, which a cell holds as JSON or with `|` between its items."""
        value = as_text(self[name])
        if isinstance(value, list):
            return value
        if isinstance(value, str) and not self.is_list(name):
            return [item for item in value.split("|") if item.strip()]
        try:
            return json.loads(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise self.error(
                f'the {name} {str(value)[:80]} is not a JSON list. Write ["a", "b"] or a|b.'
            ) from error

    def texts(self, name: str) -> list[str]:
        return [self.checked_text(f"item in {name}", item) for item in self.items(name)]

    def numbers(self, name: str, count: int) -> list[float]:
        return self.checked_numbers(name, self.items(name), count)

    def records(self, name: str) -> Iterator["Record"]:
        for number, item in enumerate(self.items(name)):
            yield Record(f"{self.place}.{name}[{number}]", item)

    def checked_text(self, name: str, value: Any) -> str:
        text = as_text(value)
        if not isinstance(text, str) or not text:
            problem = "is empty" if text == "" else "is not a single text"
            raise self.error(f"the {name} {problem}. Correct it, or delete the row.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"the {name} has half a character, {text[error.start]!r}. Delete it."
            ) from error
        return text

    def checked_numbers(self, name: str, items: Any, count: int) -> list[float]:
        if not isinstance(items, list) or len(items) != count:
            raise self.error(
                f"the {name} is {str(items)[:80]}. Give {count} numbers, as a JSON list or with | "
                "between them."
            )
        return [self._number(f"item in {name}", item) for item in items]

    def _number(self, name: str, value: Any) -> float:
        text = str(value) if isinstance(value, float) else self.checked_text(name, value)
        with suppress(ValueError):
            if math.isfinite(number := float(text.replace("\N{MINUS SIGN}", "-"))):
                return number
        raise self.error(
            f"the {name} is {text!r}. Write a finite number such as -1234.5: with a decimal "
            "point, and no comma, space or unit."
        )
