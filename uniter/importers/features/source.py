"""What a format of ready features provides."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from uniter.data.store import Regions


class Image(NamedTuple):
    """An image that is not decoded yet, so that a flaw in it does not end its source.

    Attributes:
        place: its file and its line or key, for messages.
        settings: where its boxes came from, for the manifest.
    """

    key: str
    place: str
    settings: dict[str, Any]
    decode: Callable[[], Regions]


class Source(NamedTuple):
    """An open file or folder. `total` is its number of images, or 0 if that is not known."""

    images: Iterator[Image]
    total: int = 0


FeatureFormat = Callable[[Path], AbstractContextManager[Source]]
