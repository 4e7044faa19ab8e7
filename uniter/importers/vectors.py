"""Ready vectors from a table's columns, beside what its format reads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from uniter.data.examples import VECTOR_PREFIX
from uniter.data.tables import Column, Row, Table
from uniter.errors import UniterError
from uniter.importers.format import Example, Format, LeftOut, Note

# A vector's name, and the headings whose cells make it up. A heading may have `*` in it.
Headings = Mapping[str, Sequence[str]]

VECTOR = pa.list_(pa.float32())


def with_vectors(format: Format, headings: Headings, first_source: Table) -> Format:
    """The first row decides each vector's width, and whether it is a sequence."""
    first = next(_vectors(first_source, headings), None)
    if first is None:
        return format
    shapes = {name: (values.ndim, values.shape[-1]) for name, values in first[1].items()}

    def read(table: Table, mapping: Mapping[str, str]) -> Iterator[Example | LeftOut | Note]:
        notes: list[Note] = []
        items = _set_notes_aside(format.read(table, mapping), notes)
        for item, pair in zip_longest(items, _vectors(table, headings)):
            if item is None or pair is None:
                raise _uneven(table)
            if isinstance(item, LeftOut):
                yield item
                continue
            row, vectors = pair
            for name, values in vectors.items():
                if (values.ndim, values.shape[-1]) != shapes[name]:
                    raise row.error(
                        f"{name} has the shape {list(values.shape)}, and in the first row "
                        f"{list(first[1][name].shape)}. Give it one width throughout."
                    )
                item[VECTOR_PREFIX + name] = list(values) if values.ndim == 2 else values
            yield item
        yield from notes

    types = {
        VECTOR_PREFIX + n: pa.list_(VECTOR) if axes == 2 else VECTOR
        for n, (axes, _) in shapes.items()
    }
    return replace(format, read=read, targets={**format.targets, **types})


def _set_notes_aside(items: Iterable[Any], notes: list[Note]) -> Iterator[Example | LeftOut]:
    for item in items:
        if isinstance(item, Note):
            notes.append(item)
        else:
            yield item


def _vectors(table: Table, headings: Headings) -> Iterator[tuple[Row, dict[str, np.ndarray]]]:
    readings = [table.rows(list(map(Column, names))) for names in headings.values()]
    for rows in zip_longest(*readings):
        if None in rows:
            raise _uneven(table)
        yield rows[0], dict(zip(headings, map(_joined, rows), strict=True))


def _uneven(table: Table) -> UniterError:
    return UniterError(f"With --vector, give every column in {table} one row for each example.")


def _joined(row: Row) -> np.ndarray:
    """[width], or [steps, width] without the steps of NaN that pad a sequence in an array."""
    try:
        with np.errstate(over="ignore"):
            values = np.concatenate([np.asarray(_cell(row, n), np.float32) for n in row.values], -1)
    except (TypeError, ValueError) as error:
        if isinstance(error, UniterError):
            raise
        values = np.empty(0)
    if values.ndim == 2:
        values = values[: np.flatnonzero(~np.isnan(values).all(1)).max(initial=-1) + 1]
    if values.ndim > 2 or not values.size or not np.isfinite(values).all():
        raise row.error(
            f"{', '.join(list(row.values)[:5])} must hold finite numbers: one in each cell, a list "
            "of them, or a list of equally long lists."
        )
    return values


def _cell(row: Row, name: str) -> list:
    if row.is_list(name) or "|" in str(row[name]):
        return row.items(name)
    return [row.number(name)]
