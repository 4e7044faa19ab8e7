"""What an importer provides."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from uniter.data.examples import canonical_split

Example = dict[str, Any]
# Something that was left out or changed. The summary counts the times that each is yielded.
Note = str

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])")


@dataclass(frozen=True)
class Format:
    """An outside format.

    Attributes:
        read: given a source and the user's column mapping, yields examples and notes. An example
            has `text`, `images` and its targets. If the source gives them, it has `id`, `split`
            and `true_boxes`: x1, y1, x2, y2 in pixels of each object in its first image.
        targets: the type of each target column.
        split_files: given a source, the official lists of images found beside it, by split.
        has_columns: whether a column mapping means anything to `read`.
        joins_sources: whether `read` is called once, with the other sources as further arguments.
        needs_vectors: whether its examples have no other input.
    """

    read: Callable[..., Iterable[Example | Note]]
    targets: Mapping[str, pa.DataType] = field(default_factory=dict)
    split_files: Callable[[Path], dict[str, Path]] = lambda _: {}
    has_columns: bool = False
    joins_sources: bool = False
    needs_vectors: bool = False


def split_in(name: str) -> str | None:
    """The split that a name such as captions_val2017.json speaks of, if it is just one."""
    splits = set(map(canonical_split, _SPLIT_WORD.findall(name.lower())))
    return splits.pop() if len(splits) == 1 else None
