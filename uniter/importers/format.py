"""What an importer provides, and the checks that all of them share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from uniter.errors import UniterError

Example = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """An outside format.

    Attributes:
        read: given a source and the user's column mapping, yields examples. Each has `text`,
            `images` and its targets, and has `id` and `split` if the source gives them.
        targets: the type of each target column.
        split_files: given a source, the official lists of images found beside it, by split.
        has_columns: whether a column mapping means anything to `read`.
    """

    read: Callable[[Path, Mapping[str, str]], Iterable[Example]]
    targets: Mapping[str, pa.DataType] = field(default_factory=dict)
    split_files: Callable[[Path], dict[str, Path]] = lambda _: {}
    has_columns: bool = False


def caption_example(place: str, fields: Mapping[str, Any]) -> Example:
    """An example from `image`, `caption` and other text fields, none of which may be empty."""
    for name, value in fields.items():
        if not isinstance(value, str) or not value:
            problem = "is empty" if value == "" else "is not a single text"
            raise UniterError(f"{place}: the {name} {problem}. Correct it, or delete the row.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UniterError(
                f"{place}: the {name} has half a character, {value[error.start]!r}. Delete it."
            ) from error
    example = dict(fields)
    example["text"], example["images"] = example.pop("caption"), [example.pop("image")]
    return example
