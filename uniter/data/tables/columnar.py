"""Reads the tables that are stored column by column: Parquet files and NumPy's .npz."""

import json
import zipfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL.Image import Image

from uniter.data.tables.photos import TablePhoto, are_named, holds_photos, photos_in, with_keys
from uniter.data.tables.row import is_empty
from uniter.data.tables.table import (
    Cells,
    Column,
    ColumnFinder,
    Table,
    matching_positions,
    without_nulls,
)
from uniter.errors import UniterError

ROWS_PER_READ = 128  # few, as each may hold a photo
BYTES_PER_READ = 2**20


class ColumnarTable(Table):
    """A table of equally long columns, of which only the wanted ones are read.

    Where its cells hold photos, its rows have their keys: see `uniter.data.tables.photos`.
    """

    headings: list[str]

    @abstractmethod
    def values(self, headings: Sequence[str], pixels: bool = False) -> Iterator[Sequence[Any]]:
        """Yield each row's values in these columns. Without `pixels`, a photo's name is enough."""

    def may_hold_photos(self, heading: str) -> bool:
        """Tell whether the column's type allows it."""
        return False

    @cached_property
    def photo_headings(self) -> list[str]:  # type: ignore[override]
        candidates = filter(self.may_hold_photos, self.headings)
        return [h for h in candidates if holds_photos(row[0] for row in self.values([h], True))]

    def photos(self) -> Iterator[tuple[str, bytes | Image]]:
        for photo in self._photos():
            if photo.content is not None:
                yield photo.key(self._has_names), photo.content

    def cells(self, finder: ColumnFinder) -> Cells:
        positions = self._positions(finder)
        headings = [self.headings[at] for at in positions.values()] or self.headings[:1]
        empty_rows = None
        for number, values in enumerate(self._values_with_keys(headings), 1):
            if is_empty(values):
                if empty_rows is None:
                    rows = enumerate(self.values(self.headings), 1)
                    empty_rows = {number for number, row in rows if is_empty(row)}
                if number in empty_rows:
                    continue
            cells = dict(zip(positions, values, strict=False))
            yield f"{self.name}, row {number}", number, without_nulls(cells, finder)

    def _positions(self, finder: ColumnFinder) -> dict[str, int]:
        """Find the columns. Where no heading says which is the image, a column of photos does."""
        image = finder.wanted.get("image")
        if image and image.aliases and len(self.photo_headings) == 1:
            [heading] = self.photo_headings
            named = [self.headings[at] for at in matching_positions(image, self.headings)]
            if not named:
                finder.wanted["image"] = Column(heading)
            elif heading not in named:
                self.warn_once(
                    f"The images of {self} are those that {named[0]!r} names. For the photos that "
                    f"it holds, pass --column image={heading}."
                )
        return finder.positions(self.name, self.headings)

    def _values_with_keys(self, headings: Sequence[str]) -> Iterator[Sequence[Any]]:
        if not (places := [at for at, h in enumerate(headings) if h in self.photo_headings]):
            yield from self.values(headings)
            return
        for values in map(list, self.values(headings, pixels=not self._has_names)):
            for at in places:
                values[at] = with_keys(values[at], self._has_names)
            yield values

    def _photos(self) -> Iterator[TablePhoto]:
        rows = self.values(self.photo_headings, pixels=True) if self.photo_headings else ()
        return photos_in(chain.from_iterable(rows))

    @cached_property
    def _has_names(self) -> bool:
        return are_named(self._photos())


class ArrowTable(ColumnarTable):
    """A table that comes in Arrow's batches. Hugging Face's classes are read by name."""

    def __init__(self, name: Path | str, schema: pa.Schema) -> None:
        super().__init__(name)
        self._schema, self.headings = schema, schema.names

    @abstractmethod
    def batches(self, headings: Sequence[str], pixels: bool) -> Iterator[pa.RecordBatch | pa.Table]:
        """Yield a few rows at a time, with these columns at least."""

    def values(self, headings: Sequence[str], pixels: bool = False) -> Iterator[Sequence[Any]]:
        classes = list(map(self._class_names, headings))
        for batch in self.batches(headings, pixels):
            columns = (batch.column(batch.schema.names.index(name)) for name in headings)
            yield from zip(*map(_as_python, columns, classes), strict=True)

    def may_hold_photos(self, heading: str) -> bool:
        return "binary" in str(self._type(heading))

    def _type(self, heading: str) -> pa.DataType:
        return self._schema.types[self.headings.index(heading)]

    def _class_names(self, heading: str) -> dict[int, str]:
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            feature = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"][heading]
            return dict(enumerate(feature.get("feature", feature)["names"]))
        return {}


class ParquetTable(ArrowTable):
    """A Parquet file, read a page at a time however large its row groups are."""

    def __init__(self, path: Path) -> None:
        with _opened(path) as file:
            super().__init__(path, file.schema_arrow)
            self._length = file.metadata.num_rows

    def batches(self, headings: Sequence[str], pixels: bool) -> Iterator[pa.RecordBatch]:
        wanted = [f"{h}.path" if self._has_path(h) and not pixels else h for h in headings]
        with _opened(Path(self.name)) as file:
            yield from file.iter_batches(ROWS_PER_READ, columns=wanted, use_threads=False)

    def is_longer_than(self, rows: int) -> bool:
        return self._length > rows

    def _has_path(self, heading: str) -> bool:
        kind = self._type(heading)
        return pa.types.is_struct(kind) and set(kind.names) == {"bytes", "path"}


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(
            path, buffer_size=BYTES_PER_READ, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
        raise UniterError(
            f"{path} is cut off, damaged or not Parquet ({error}). Copy it again."
        ) from error


def _as_python(column: pa.Array, classes: dict[int, str]) -> list[Any]:
    def named(value: Any) -> Any:
        """Name a class. The class -1, which stands for no label, becomes None."""
        return list(map(named, value)) if isinstance(value, list) else classes.get(value)

    if pa.types.is_timestamp(column.type):
        # Python's dates have no nanoseconds.
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    if column.type in (pa.binary(), pa.large_binary()):
        # Some writers do not mark their text as such.
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.string())
    return list(map(named, column.to_pylist())) if classes else column.to_pylist()


class ArrayTable(ColumnarTable):
    """An .npz file: each array is a column, with a row along its first axis."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            with zipfile.ZipFile(path) as archive:
                self.headings = [name.removesuffix(".npy") for name in archive.namelist()]
        except zipfile.BadZipFile as error:
            raise UniterError(f"{path} is cut off, or is no .npz file. Save it again.") from error

    def values(self, headings: Sequence[str], pixels: bool = False) -> Iterator[Sequence[Any]]:
        for cells in zip(*self._arrays(headings), strict=True):
            yield [cell.tolist() for cell in cells]

    def is_longer_than(self, rows: int) -> bool:
        return any(len(array) > rows for array in self._arrays(self.headings[:1]))

    def _arrays(self, names: Sequence[str]) -> list[np.ndarray]:
        try:
            with np.load(self.name, allow_pickle=False) as file:
                arrays = [np.atleast_1d(file[name]) for name in names]
        except (ValueError, zipfile.BadZipFile) as error:
            raise UniterError(
                f"{self} cannot be read ({error}). Save it with arrays of numbers or strings."
            ) from error
        if len(lengths := {len(a): name for name, a in zip(names, arrays, strict=True)}) > 1:
            sizes = " and ".join(f"{length} in {name}" for length, name in lengths.items())
            raise UniterError(f"{self} has {sizes}. Give every array one row for each example.")
        return [array.astype(str) if array.dtype.kind == "S" else array for array in arrays]
