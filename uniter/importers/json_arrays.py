"""Streaming the records of JSON files that are too big to load."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ijson

from uniter.data.tables import as_text
from uniter.data.text_files import open_source
from uniter.errors import UniterError


def read_array(path: Path, array: str, keys: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """For each object in a top-level array, yield its place and the values of `keys`, as text."""
    count = 0
    for count, record in enumerate(_items(path, f"{array}.item"), start=1):
        place = f"{path}, {array}[{count - 1}]"
        for key in keys:
            if not isinstance(record, dict) or key not in record:
                raise UniterError(f"{place} has no {key!r}. Is this the right file and format?")
        yield place, [as_text(record[key]) for key in keys]
    if not count:
        raise UniterError(f"{path} lists no {array!r}. Is this the right file and format?")


def _items(path: Path, prefix: str) -> Iterator[Any]:
    with open_source(path, "rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            yield from ijson.items(file, prefix, use_float=True)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            problem = " ".join(str(error).split())
            raise UniterError(
                f"{path} is not whole, valid JSON in UTF-8 ({problem}). Download it again."
            ) from error
