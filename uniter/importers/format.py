"""Defines what an importer provides, and what the importers of tables and of downloads share."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from uniter.data.annotations import Flaws
from uniter.data.examples import canonical_split
from uniter.data.tables import Column, Row, Table, open_table

Example = dict[str, Any]
# What was changed in an example, or what it lacks. The summary counts how often each is yielded.
Note = str

SPLITS = {"train", "val", "test"}
STRINGS = pa.list_(pa.string())
IMAGE_HEADINGS = (
    *("image_name", "image_path", "image_file", "image_id"),
    *("file_name", "file_path", "file", "path", "img", "photo"),
)
IMAGE = Column("image", IMAGE_HEADINGS)


@dataclass(frozen=True)
class LeftOut:
    """Stands for a record that gives no example. `reason` completes "left out because"."""

    reason: str


Items = Iterable[Example | LeftOut | Note]


@dataclass(frozen=True)
class Format:
    """An outside format of annotations, and how to read it.

    Attributes:
        read: given a source and the user's column mapping, yields an example or a `LeftOut` for
            each record, and any notes. An example has `text`, `images` and its targets. If the
            source gives them, it has `id`, `split` and `true_boxes`: x1, y1, x2, y2 in pixels of
            each object in its first image.
        targets: the type of each target column.
        split_files: given a source, the official lists of images found beside it, by split.
        has_columns: whether a column mapping means anything to `read`.
        joins_sources: whether `read` is called once, with the other sources as further arguments.
        needs_vectors: whether its examples have no other input.
        open: given a path and the user's encoding, the source that `read` takes.
    """

    read: Callable[..., Items]
    targets: Mapping[str, pa.DataType] = field(default_factory=dict)
    split_files: Callable[[Path], dict[str, Path]] = lambda _: {}
    has_columns: bool = False
    joins_sources: bool = False
    needs_vectors: bool = False
    open: Callable[[Path, str], Any] = lambda path, _: path


def optional(name: str, *aliases: str) -> Column:
    return Column(name, aliases, required=False)


def read_rows(
    table: Table, columns: Sequence[Column], mapping: Mapping[str, str]
) -> Iterator[tuple[Row, Example]]:
    """Yield each row, with the `id` and `split` of its example if the table has them."""
    first = None
    for row in table.rows([*columns, optional("split")], mapping):
        names: dict[str, str] = {}
        for name in ("id", "split"):
            if name in row.values:
                names[name] = row.text(name)
        first = names if first is None else first
        # A JSON line that lacks its split would otherwise end up in train.
        if names.keys() != first.keys():
            raise row.error(f"only some rows have {min({*names} ^ {*first})!r}. Give it in all.")
        yield row, names


def table_format(
    columns: Sequence[Column], example: Callable[[Row], Example | LeftOut], **targets: pa.DataType
) -> Format:
    """Return the format of tables in which each row is one example."""

    def read(table: Table, mapping: Mapping[str, str]) -> Iterator[Example | LeftOut]:
        for row, names in read_rows(table, columns, mapping):
            item = example(row)
            yield item if isinstance(item, LeftOut) else item | names

    return Format(read, targets, has_columns=True, open=open_table)


def download_format(
    read: Callable[[Any, Flaws], Items], targets: Mapping[str, pa.DataType] = {}, **options: Any
) -> Format:
    """Return the format of an official download, which may well have a few flawed records.

    `read` takes the source and its `Flaws`, and reads each record in `with flaws:`.
    """

    def read_and_report(source: Any, _: Mapping[str, str]) -> Items:
        flaws = Flaws(str(source))
        yield from read(source, flaws)
        yield from flawed_records(flaws)

    return Format(read_and_report, targets, **options)


def flawed_records(flaws: Flaws) -> list[LeftOut]:
    """Report the flaws, and return what an importer yields for them."""
    return [LeftOut("their record is flawed")] * flaws.report()


def split_in(name: str) -> str | None:
    """Return the split in a name such as captions_val2017.json, if it has just one."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = SPLITS.intersection(map(canonical_split, words))
    return splits.pop() if len(splits) == 1 else None
