"""Finds the photos that a table holds in its cells, and gives each a key.

A cell holds a file's bytes, a PIL image, Hugging Face's {"bytes", "path"}, or a list of those.
"""

import os
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import ExifTags, Image

from uniter.errors import UniterError

SAMPLE_CELLS = 100  # that tell a column of photos from one of sounds or checksums
_PHOTO_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II[*+]\0|MM\0[*+]|P[56]\n"
    rb"|....ftyp(avi|hei|hev|mif|msf)",
    re.DOTALL,
)


class TablePhoto(NamedTuple):
    """A photo in a cell. It has a name, a content, or both."""

    name: str
    content: bytes | Image.Image | None

    def key(self, by_name: bool) -> str:
        return self.name if by_name or self.content is None else self.digest().hex()

    def digest(self) -> bytes:
        if not isinstance(image := self.content, Image.Image):
            return xxhash.xxh3_128_digest(image or b"")
        try:
            pixels, orientation = image.tobytes(), image.getexif().get(ExifTags.Base.Orientation)
        except Exception as error:  # Pillow reads a file only now, and raises nearly every type.
            raise UniterError(
                f"The PIL image {self.name or image} is closed or damaged ({error}). "
                "Open it again, or give its path."
            ) from error
        facts = image.mode, image.size, image.getpalette(), image.info.get("transparency")
        return xxhash.xxh3_128_digest(repr((facts, orientation)).encode() + pixels)


def as_photo(cell: Any) -> TablePhoto | None:
    if isinstance(cell, dict) and cell and cell.keys() <= {"bytes", "path"}:
        name, content = cell.get("path") or "", cell.get("bytes")
        if isinstance(name, str) and isinstance(content, bytes | None):
            return TablePhoto(name.strip(), content)
    if isinstance(cell, Image.Image):
        return TablePhoto(os.fsdecode(getattr(cell, "filename", "")), cell)
    return TablePhoto("", cell) if isinstance(cell, bytes) else None


def photos_in(cells: Iterable[Any]) -> Iterator[TablePhoto]:
    for cell in cells:
        if isinstance(cell, list):
            yield from photos_in(cell)
        elif photo := as_photo(cell):
            yield photo


def holds_photos(column: Iterable[Any]) -> bool:
    sample = islice((cell for cell in column if cell is not None), SAMPLE_CELLS)
    contents = (photo.content for photo in photos_in(sample))
    return any(not isinstance(data, bytes) or _PHOTO_START.match(data) for data in contents)


def are_named(photos: Iterable[TablePhoto]) -> bool:
    """Tell whether names can be the keys: each photo has one, and no two different ones share it.

    Hugging Face keeps only a path's last part, so cat/1.jpg and dog/1.jpg both become 1.jpg.
    """
    names, pairs = array("q"), array("q")
    for photo in photos:
        if photo.content is not None:
            if not photo.name:
                return False
            names.append(hash(photo.name))
            pairs.append(hash((photo.name, photo.digest())))
    return len(np.unique(names)) == len(np.unique(pairs))


def with_keys(cell: Any, by_name: bool) -> Any:
    """Return the cell with each photo's key in its place."""
    if isinstance(cell, list):
        return [with_keys(item, by_name) for item in cell]
    return photo.key(by_name) if (photo := as_photo(cell)) else cell
