"""Streaming the records of JSON files that are too big to load."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import ijson

from uniter.data.text_files import open_json
from uniter.errors import UniterError
from uniter.importers.record import Record


def read_array(path: Path, array: str = "") -> Iterator[Record]:
    """The objects in the array under a top-level key, or in the array that is the whole file."""
    count, place = 0, f"{path}, {array}"
    with open_json(path) as file:
        for item in ijson.items(file, f"{array}.item".lstrip("."), use_float=True):
            yield Record(f"{place}[{count}]", item)
            count += 1
    if not count:
        missing = repr(array) if array else "records"
        raise UniterError(f"{path} lists no {missing}. Is this the right file and format?")


def read_object(path: Path) -> Record:
    """A small file, whole."""
    with open_json(path) as file:
        [values] = ijson.items(file, "", use_float=True)
    return Record(str(path), values)


def read_value(path: Path, key: str) -> Any:
    """The value of a top-level key, or None."""
    with open_json(path) as file:
        return next(ijson.items(file, key), None)


def first_key(path: Path, keys: Collection[str]) -> str:
    """Which of these top-level keys comes first."""
    with open_json(path) as file:
        for prefix, _, _ in ijson.parse(file):
            if prefix in keys:
                return prefix
    raise UniterError(f"{path} lists no {' or '.join(keys)}. Is this the right file and format?")
