"""Reads the tables in which each row is an object with its own keys: JSON and JSON Lines."""

import json
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from uniter.data.tables.row import is_empty
from uniter.data.tables.table import Cells, ColumnFinder, Table, cells_of_parts, without_nulls
from uniter.data.text_files import (
    TextFile,
    count_lines,
    line_error,
    open_json,
    read_lines,
    read_text,
)
from uniter.errors import UniterError

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_WHOLE_TOKENS = re.compile(rf'(?:[^",]*+(?:{_STRING}|,))*+')
# Python writes these, which are not JSON.
_NOT_JSON = {"NaN": "null", "Infinity": "1e999"}
_STRING_OR_NOT_JSON = re.compile("|".join([_STRING, *_NOT_JSON]))


class ObjectTable(Table):
    """A table whose rows are dicts."""

    @abstractmethod
    def objects(self) -> Iterator[tuple[int, Any]]:
        """Yield each row's number and object."""

    def cells(self, finder: ColumnFinder) -> Cells:
        known: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        for number, row in self.objects():
            place = f"{self.name}, {self.unit} {number}"
            if not isinstance(row, dict):
                raise UniterError(f"{place}: this is not a JSON object. Write one for each row.")
            if len(row) != 1 and is_empty(row.values()):
                continue
            if (keys := tuple(row)) not in known:
                known[keys] = [(n, keys[at]) for n, at in finder.positions(place, keys).items()]
            cells = {name: row[key] for name, key in known[keys]}
            yield place, number, without_nulls(cells, finder)


class JsonLines(ObjectTable):
    """A file with one JSON object on each line."""

    unit = "line"

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.path)
        self._file = file

    def objects(self) -> Iterator[tuple[int, Any]]:
        for number, line in read_lines(*self._file):
            if not line.isspace():
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError) as error:
                    problem = f"this is not JSON ({getattr(error, 'msg', error)})"
                    problem += f": {line.strip()[:40]!r}"
                    remedy = "Write one JSON object on each line."
                    raise line_error(self._file.path, number, f"{problem}. {remedy}") from error

    def is_longer_than(self, rows: int) -> bool:
        return count_lines(*self._file, rows) > rows


class JsonArray(ObjectTable):
    """The array that is the whole file, or the one under a top-level `key`."""

    def __init__(self, file: TextFile, key: str = "") -> None:
        super().__init__(f"{file.path}, list {key!r}" if key else file.path)
        self._file, self._prefix = file, f"{key}.item" if key else "item"

    def objects(self) -> Iterator[tuple[int, Any]]:
        import ijson

        with _open_for_ijson(self._file) as file:
            yield from enumerate(ijson.items(file, self._prefix), 1)

    def is_longer_than(self, rows: int) -> bool:
        """Count how often the first row's keys stand in the text, as parsing takes long."""
        _, first = next(self.objects(), (0, None))
        keys = [f'"{key}"' for key in first][:3] if isinstance(first, dict) else []
        counts = [0] * len(keys)
        for chunk in read_text(*self._file):
            counts = [count + chunk.count(key) for count, key in zip(counts, keys, strict=True)]
        return min(counts, default=0) > rows


class ObjectList(ObjectTable):
    """A table whose rows are a list of dicts in memory."""

    def __init__(self, name: str, rows: list[Any]) -> None:
        super().__init__(name)
        self._rows = rows

    def objects(self) -> Iterator[tuple[int, Any]]:
        return enumerate(self._rows, 1)

    def is_longer_than(self, rows: int) -> bool:
        return len(self._rows) > rows


class JsonDocument(JsonLines):
    """A .json file that starts with an object: JSON Lines, or one object that holds the rows."""

    def cells(self, finder: ColumnFinder) -> Cells:
        if (outline := self._outline) is None:
            return super().cells(finder)
        keys, headings = outline
        lists = {k: JsonArray(self._file, k) for k in headings if finder.accepts([*headings[k]])}
        if not lists and (not headings or finder.accepts(keys)):
            rows = _rows_in(json.loads("".join(read_text(*self._file))), finder)
            return ObjectList(self.name, rows).cells(finder)
        if not lists:  # The nearest explains what it lacks.
            key = max(headings, key=lambda key: finder.coverage([*headings[key]]))
            lists = {key: JsonArray(self._file, key)}
        is_coco = "annotations" in lists and "file_name" in headings.get("images", ())
        if is_coco and "image" in finder.wanted and "image_id" in finder.wanted["image"].aliases:
            raise UniterError(
                f"{self} has COCO's layout, in which image_id is not the image's name. For "
                "captions, use `uniter import coco`; or take the ids with --column image=image_id."
            )
        return cells_of_parts(self.name, "lists", lists, finder)

    def is_longer_than(self, rows: int) -> bool:
        if sum(chunk.count("{") for chunk in read_text(*self._file)) <= rows:
            return False
        if (outline := self._outline) is None:
            return super().is_longer_than(rows)
        keys, headings = outline
        return len(keys) > rows or any(
            JsonArray(self._file, k).is_longer_than(rows) for k in headings
        )

    @cached_property
    def _outline(self) -> tuple[list[str], dict[str, set[str]]] | None:
        """Return the object's keys and those in each of its lists, or None for JSON Lines."""
        import ijson

        keys, headings, documents = [], defaultdict(set), 0
        with _open_for_ijson(self._file) as file:
            for prefix, event, value in ijson.parse(file, multiple_values=True):
                if event == "map_key" and not prefix:
                    keys.append(value)
                elif event == "map_key" and prefix.partition(".")[2] == "item":
                    headings[prefix.partition(".")[0]].add(value)
                elif event == "start_map" and not prefix and (documents := documents + 1) > 1:
                    return None
        return keys, headings


def _rows_in(document: dict[str, Any], finder: ColumnFinder) -> list[Any]:
    """Return the rows of one of pandas' layouts (split, index, columns), or the object itself."""
    match document:
        case {"columns": [str(), *_] as headings, "data": [list(), *_] as rows} if all(
            isinstance(row, list) and len(row) == len(headings) for row in rows
        ):
            return [dict(zip(map(str, headings), row, strict=True)) for row in rows]
    values = list(document.values())
    kinds = set(map(type, values))
    if kinds == {dict} and not finder.accepts(list(document)) and finder.coverage(list(values[0])):
        return values
    if kinds == {list} and len(set(map(len, values))) == 1 and values[0]:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if kinds == {dict} and values[0] and all(v.keys() == values[0].keys() for v in values):
        return [{name: cells[key] for name, cells in document.items()} for key in values[0]]
    return [document]


def _open_for_ijson(file: TextFile) -> AbstractContextManager[Any]:
    """Open a file for ijson, with the NaN and Infinity that Python writes turned into JSON."""

    def mended(text: str) -> str:
        if not any(word in text for word in _NOT_JSON):
            return text
        return _STRING_OR_NOT_JSON.sub(lambda match: _NOT_JSON.get(match[0], match[0]), text)

    def chunks() -> Iterator[str]:
        rest = ""
        for chunk in read_text(*file):
            text = rest + chunk
            end = next(_WHOLE_TOKENS.finditer(text)).end()
            yield mended(text[:end])
            rest = text[end:]
        yield mended(rest)

    return open_json(file.path, chunks())
