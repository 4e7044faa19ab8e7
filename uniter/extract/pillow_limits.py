"""Raising Pillow's limits, which are global, only while one of our pictures is decoded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, PngImagePlugin

# Phones take photos of 200 million.
MAX_PIXELS = 250_000_000
# Of a PNG's text and colour profile. Editors keep their whole history there.
MAX_METADATA_BYTES = 2**27

_OURS = {
    (Image, "MAX_IMAGE_PIXELS"): MAX_PIXELS,
    (PngImagePlugin, "MAX_TEXT_CHUNK"): MAX_METADATA_BYTES,
    (PngImagePlugin, "MAX_TEXT_MEMORY"): MAX_METADATA_BYTES,
}
_lock = threading.Lock()
# The program's own limits, once for each decoding in progress.
_saved: list[list[int | None]] = []


@contextmanager
def raised_limits() -> Iterator[None]:
    """The first thread to enter raises the limits, and the last to leave puts them back."""
    with _lock:
        _saved.append(_saved[0] if _saved else [getattr(*setting) for setting in _OURS])
        for (setting, ours), theirs in zip(_OURS.items(), _saved[0], strict=True):
            setattr(*setting, theirs and max(theirs, ours))
    try:
        yield
    finally:
        with _lock:
            limits = _saved.pop()
            if not _saved:
                for setting, theirs in zip(_OURS, limits, strict=True):
                    setattr(*setting, theirs)
