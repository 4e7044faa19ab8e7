"""What an importer provides."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from uniter.data.examples import canonical_split

Example = dict[str, Any]
# What was changed in an example, or what it lacks. The summary counts how often each is yielded.
Note = str

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLITS = {"train", "val", "test"}


@dataclass(frozen=True)
class LeftOut:
    """Stands for a record that gives no example. `reason` completes "left out because"."""

    reason: str


@dataclass(frozen=True)
class Format:
    """An outside format.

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

    read: Callable[..., Iterable[Example | LeftOut | Note]]
    targets: Mapping[str, pa.DataType] = field(default_factory=dict)
    split_files: Callable[[Path], dict[str, Path]] = lambda _: {}
    has_columns: bool = False
    joins_sources: bool = False
    needs_vectors: bool = False
    open: Callable[[Path, str], Any] = lambda path, _: path


def split_in(name: str) -> str | None:
    """The split that a name such as captions_val2017.json speaks of, if it is just one."""
    splits = _SPLITS.intersection(map(canonical_split, _WORD.findall(name)))
    return splits.pop() if len(splits) == 1 else None


def split_folder(path: Path) -> Path | None:
    """The folder, such as test/ in test/metadata.jsonl, that names the split of a file in it.

    People keep projects in ~/dev and ~/test too. So those names need more: to be spelled out in a
    relative path, a Hugging Face `metadata` file, or another split's folder beside them. A folder
    further up counts only if the other split's holds the same file.
    """
    whole = Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow links)
    for folder in whole.parents:
        if (split := _folder_split(folder)) is None:
            continue
        inner = whole.relative_to(folder)
        others = [
            other for other in folder.parent.glob("*/") if _folder_split(other) not in (None, split)
        ]
        if any((other / inner).exists() for other in others):
            return folder
        if folder == whole.parent and (
            not folder.name.lower().startswith(("dev", "test"))
            or (path.parent.name == folder.name and not path.is_absolute())
            or path.name.lower().startswith("metadata.")
            or others
        ):
            return folder
    return None


def _folder_split(folder: Path) -> str | None:
    split = canonical_split(folder.name.rstrip("0123456789_-"))
    return split if split in _SPLITS else None
