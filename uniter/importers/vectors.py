"""Reads ready vectors from a table's columns, beside what its format reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pyarrow as pa

from uniter.data.examples import VECTOR_PREFIX
from uniter.data.tables import Column, Row, Table
from uniter.errors import UniterError
from uniter.importers.format import Format, Items, LeftOut, Note

# A vector's name, and the headings whose cells make it up. A heading may have `*` in it.
Headings = Mapping[str, Sequence[str]]

VECTOR = pa.list_(pa.float32())


def with_vectors(format: Format, headings: Headings, first_source: Table) -> Format:
    """Add vectors to a format. The first row decides their widths, and which are sequences."""
    _, first = next(_vectors(first_source, headings), (None, None))
    if first is None:
        return format

    def read(table: Table, mapping: Mapping[str, str]) -> Items:
        rows = _vectors(table, headings)
        for item in format.read(table, mapping):
            if not isinstance(item, Note):
                if (row_and_vectors := next(rows, None)) is None:
                    raise _uneven(table)
                if not isinstance(item, LeftOut):
                    item |= columns(*row_and_vectors)
            yield item
        if next(rows, None):
            raise _uneven(table)

    def columns(row: Row, vectors: dict[str, np.ndarray]) -> Iterator[tuple[str, object]]:
        for name, values in vectors.items():
            if (values.ndim, values.shape[-1]) != (first[name].ndim, first[name].shape[-1]):
                raise row.error(
                    f"{name} has the shape {list(values.shape)}, and in the first row "
                    f"{list(first[name].shape)}. Give it one width throughout."
                )
            yield VECTOR_PREFIX + name, list(values) if values.ndim == 2 else values

    types = {
        VECTOR_PREFIX + n: pa.list_(VECTOR) if v.ndim == 2 else VECTOR for n, v in first.items()
    }
    return replace(format, read=read, targets={**format.targets, **types})


def _vectors(table: Table, headings: Headings) -> Iterator[tuple[Row, dict[str, np.ndarray]]]:
    readings = [table.rows(list(map(Column, names))) for names in headings.values()]
    for rows in zip_longest(*readings):
        if None in rows:
            raise _uneven(table)
        yield rows[0], dict(zip(headings, map(_joined, rows), strict=True))


def _uneven(table: Table) -> UniterError:
    return UniterError(f"With --vector, give every column in {table} one row for each example.")


def _joined(row: Row) -> np.ndarray:
    """Join a row's cells into [width], or [steps, width] without any padding steps of NaN."""
    try:
        with np.errstate(over="ignore"):
            values = np.concatenate([np.asarray(_cell(row, n), np.float32) for n in row.values], -1)
    except UniterError:
        raise
    except (TypeError, ValueError):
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
