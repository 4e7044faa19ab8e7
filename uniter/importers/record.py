"""An object in a JSON file, whose values are checked as they are read."""

from collections.abc import Iterator
from typing import Any

from uniter.data.tables import Row
from uniter.errors import UniterError


class Record(Row):
    """A row that may hold further records. `place` names the file and the key, for errors."""

    def __init__(self, place: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise UniterError(f"{place} is not an object. Is this the right file and format?")
        super().__init__(place, values)

    def is_empty(self, name: str) -> bool:
        """Unlike `has`, this requires the key."""
        return self[name] is None or not self.has(name)

    def records(self, name: str) -> Iterator["Record"]:
        for number, item in enumerate(self.items(name)):
            yield Record(f"{self.place}.{name}[{number}]", item)
