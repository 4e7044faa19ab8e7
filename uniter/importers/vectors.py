"""Ready vectors from a table's columns, beside what its format reads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa

from uniter.data.examples import VECTOR_PREFIX
from uniter.data.tables import Column, read_table
from uniter.errors import UniterError
from uniter.importers.format import Example, Format, Note
from uniter.importers.record import Record

# A vector's name, and the headings whose cells make it up. A heading may have `*` in it.
Headings = Mapping[str, Sequence[str]]

VECTOR = pa.list_(pa.float32())


def with_vectors(format: Format, headings: Headings, first_source: Path) -> Format:
    """The first row decides each vector's width, and whether it is a sequence."""
    if not format.has_columns:
        raise UniterError("--vector needs one of the table formats.")
    first = next(_vectors(first_source, headings), None)
    if first is None:
        return format
    shapes = {name: (values.ndim, values.shape[-1]) for name, values in first[1].items()}

    def read(path: Path, mapping: Mapping[str, str]) -> Iterator[Example | Note]:
        items = format.read(path, mapping)
        notes: list[Note] = []
        for item, pair in zip_longest(_set_notes_aside(items, notes), _vectors(path, headings)):
            if item is None or pair is None:
                raise _uneven(path)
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


def _set_notes_aside(items: Iterable[Example | Note], notes: list[Note]) -> Iterator[Example]:
    for item in items:
        if isinstance(item, Note):
            notes.append(item)
        else:
            yield item


def _vectors(path: Path, headings: Headings) -> Iterator[tuple[Record, dict[str, np.ndarray]]]:
    tables = [read_table(path, list(map(Column, own))) for own in headings.values()]
    for rows in zip_longest(*tables):
        if None in rows:
            raise _uneven(path)
        records = [Record(f"{path}, line {number}", cells) for number, cells in rows]
        yield records[0], dict(zip(headings, map(_joined, records), strict=True))


def _uneven(path: Path) -> UniterError:
    return UniterError(f"Give every array in {path} one row for each example.")


def _joined(row: Record) -> np.ndarray:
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


def _cell(row: Record, name: str) -> list:
    if row.is_list(name) or "|" in str(row[name]):
        return row.items(name)
    return [row.number(name)]
