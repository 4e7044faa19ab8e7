"""Tables in which each row is an object with its own keys: JSON Lines and JSON arrays."""

import json
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from uniter.data.tables.columns import ColumnFinder
from uniter.data.tables.row import is_empty
from uniter.data.tables.table import Cells, Table, cells_of_parts, without_nulls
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
_STRING_OR_NAN = re.compile(rf"({_STRING})|NaN")


class ObjectTable(Table):
    """Rows that are dicts. A subclass provides them."""

    @abstractmethod
    def objects(self) -> Iterator[tuple[int, Any]]:
        """Yield each row after its number."""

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
            yield (
                place,
                number,
                without_nulls({name: row[key] for name, key in known[keys]}, finder),
            )


class JsonLines(ObjectTable):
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
                    remedy = "Write one JSON object on each line."
                    raise line_error(self._file.path, number, f"{problem}. {remedy}") from error

    def is_longer_than(self, rows: int) -> bool:
        return count_lines(*self._file, most=rows) > rows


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
        """Counts how often the first row's keys stand in the text, as parsing takes long."""
        _, first = next(self.objects(), (0, None))
        keys = [f'"{key}"' for key in first][:3] if isinstance(first, dict) else []
        counts = [0] * len(keys)
        for chunk in read_text(*self._file):
            counts = [count + chunk.count(key) for count, key in zip(counts, keys, strict=True)]
        return min(counts, default=0) > rows


class JsonDocument(JsonLines):
    """A .json file that starts with an object: JSON Lines, or a wrapper as in {"data": [...]}."""

    def cells(self, finder: ColumnFinder) -> Cells:
        with suppress(UniterError):
            if finder.accepts(list(next(self.objects())[1])):
                return super().cells(finder)
        headings = self._headings_of_lists()
        lists = {k: JsonArray(self._file, k) for k in headings if finder.accepts([*headings[k]])}
        if headings and not lists:
            key = max(headings, key=lambda key: finder.found([*headings[key]]))
            lists = {key: JsonArray(self._file, key)}
        return cells_of_parts(self.name, "lists", lists, finder) if lists else super().cells(finder)

    def is_longer_than(self, rows: int) -> bool:
        if sum(chunk.count("{") for chunk in read_text(*self._file)) <= rows:
            return False
        lists = [JsonArray(self._file, key) for key in self._headings_of_lists()]
        return any(x.is_longer_than(rows) for x in lists) if lists else super().is_longer_than(rows)

    def _headings_of_lists(self) -> dict[str, set[str]]:
        """The keys of the objects in each top-level list, if the file is a single object."""
        import ijson

        headings, documents = defaultdict(set), 0
        with _open_for_ijson(self._file) as file:
            for prefix, event, value in ijson.parse(file, multiple_values=True):
                if event == "map_key" and prefix.partition(".")[2] == "item":
                    headings[prefix.partition(".")[0]].add(value)
                elif event == "start_map" and not prefix and (documents := documents + 1) > 1:
                    return {}
        return headings


def _open_for_ijson(file: TextFile) -> AbstractContextManager[Any]:
    """Python writes a missing number as NaN, which is not JSON. It becomes null."""

    def with_nulls(text: str) -> str:
        return _STRING_OR_NAN.sub(lambda match: match[1] or "null", text) if "NaN" in text else text

    def chunks() -> Iterator[str]:
        rest = ""
        for chunk in read_text(*file):
            text = rest + chunk
            end = next(_WHOLE_TOKENS.finditer(text)).end()
            yield with_nulls(text[:end])
            rest = text[end:]
        yield with_nulls(rest)

    return open_json(file.path, chunks())
