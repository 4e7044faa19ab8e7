"""Decoding an image file into an upright RGB picture."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from uniter.errors import UniterError
from uniter.extract.colours import MIN_CONTRAST, to_eight_bits, to_rgb
from uniter.extract.pillow_limits import MAX_PIXELS, raised_limits

# Above this, `decode_reduced` shrinks a photo, keeping a short side of `REDUCED_SIDE` or more.
LARGE_PIXELS, REDUCED_SIDE = 80_000_000, 2048
MAX_BLANK_FRAMES = 30
# Grey levels below this cannot be told from black.
MASK_LEVELS = 8
# Pillow knows more, and hands some of them (EPS) to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
SUFFIXES = frozenset(
    suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS
) | {".heic", ".heif", ".hif", ".mpo"}

Photo = bytes | Path | str | Image.Image

# By EXIF orientation. `ImageOps.exif_transpose` rewrites all the tags, and fails on odd ones.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"is over {MAX_PIXELS:,} pixels. Scale it down."
# A PIL image reads its file on first use, and two threads may hold the same one.
_CALLERS_IMAGES = threading.Lock()
# Each takes gigabytes until it is reduced, so threads take turns.
_LARGE_IMAGES = threading.Lock()


class Decoded(NamedTuple):
    """A picture, and the width and height of its upright photo, which may be larger."""

    image: Image.Image
    size: tuple[int, int]


def decode_image(photo: Photo, name: str = "The file") -> Image.Image:
    """Decode a photo at its full size, upright and in 8-bit RGB.

    Args:
        name: what an error calls a photo that is not a path.
    """
    return _decode(photo, name, reduce=False).image


def decode_reduced(photo: Photo, name: str = "The file") -> Decoded:
    """Decode a photo like `decode_image`, but a very large one at a fraction of its size."""
    return _decode(photo, name, reduce=True)


def _decode(photo: Photo, name: str, reduce: bool) -> Decoded:
    if not isinstance(photo, Photo):
        raise UniterError(f"Give an image as a path, bytes or PIL image, not {type(photo)}.")
    name = str(photo) if isinstance(photo, Path | str) else name
    with _explaining_errors(name), raised_limits():
        if isinstance(photo, Image.Image):
            with _CALLERS_IMAGES:
                return _decode_frame(photo, name, reduce, may_draft=False)
        with _opened(photo) as file:
            if file.format in ("MPO", "HEIF") or not getattr(file, "is_animated", False):
                return _decode_frame(file, name, reduce)
            for frame in islice(ImageSequence.Iterator(file), MAX_BLANK_FRAMES + 1):
                decoded = _decode_frame(frame, name, reduce)
                if decoded.image.getcolors(1) is None:
                    break
            return decoded


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UniterError:
        raise
    except FileNotFoundError as error:
        raise UniterError(f"{name} does not exist. Check the path.") from error
    except ImportError as error:
        raise UniterError(f"{name} needs {error.name} to be decoded. Install it.") from error
    except Image.DecompressionBombError as error:
        raise UniterError(f"{name} {_TOO_LARGE}") from error
    except Image.UnidentifiedImageError as error:
        raise UniterError(
            f"{name} is not an image, or is a damaged or unusual one, such as a TIFF of 64 bits. "
            f"Give {', '.join(FORMATS)} or HEIC, in 8 or 16 bits a channel."
        ) from error
    except Exception as error:  # Pillow's decoders raise nearly every type on damaged files.
        cause = str(error).strip() or type(error).__name__
        raise UniterError(f"{name} cannot be decoded: {cause}. Copy or save it again.") from error


@contextmanager
def _opened(photo: bytes | Path | str) -> Iterator[Image.Image]:
    with io.BytesIO(photo) if isinstance(photo, bytes) else Path(photo).open("rb") as file:
        # AVIF has the same container as HEIC, and names itself among the brands at its start.
        start = file.read(64)
        if start[4:8] == b"ftyp" and not re.search(b"avi[fs]", start):
            from pillow_heif import HeifImageFile

            file.seek(0)
            # Registering it with Pillow would change what the whole program opens.
            image: Image.Image = HeifImageFile(file)
        else:
            image = Image.open(file, formats=FORMATS)
        with image:
            yield image


def _decode_frame(raw: Image.Image, name: str, reduce: bool, may_draft: bool = True) -> Decoded:
    width, height = raw.size
    if not 0 < width * height <= MAX_PIXELS:
        problem = _TOO_LARGE if width and height else "is empty."
        raise UniterError(f"{name}, at {width}x{height}, {problem}")
    is_large = width * height > LARGE_PIXELS
    with _LARGE_IMAGES if is_large else nullcontext():
        if is_large and reduce and may_draft:
            raw.draft(None, (REDUCED_SIDE, REDUCED_SIDE))  # A JPEG then skips its fine detail.
        image = _load_rgb(raw)
        if is_large and reduce:
            image = image.reduce(max(min(image.size) // REDUCED_SIDE, 1))
    if (orientation := _orientation(raw)) in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    image.info = {}  # Or decoding it again would turn it again.
    return Decoded(image, (height, width) if 5 <= orientation <= 8 else (width, height))


def _load_rgb(raw: Image.Image) -> Image.Image:
    # Of colours in 16 bits, Pillow keeps the upper 8, which a 12-bit camera leaves nearly empty.
    is_cut = re.search(r"(RGB[AXa]?|LA);16[BLN]", str(getattr(raw, "tile", "")))
    # A mask numbers its parts from 0, and so is black.
    is_mask = raw.mode == "L" and raw.format != "JPEG" and 0 < np.asarray(raw).max() < MASK_LEVELS
    image = to_rgb(raw)
    if is_cut or is_mask:
        if not (values := np.asarray(image)).any():
            raise ValueError("the upper 8 bits of its 16-bit colours are all zero")
        if 0 < np.ptp(values) < MIN_CONTRAST * 255:
            return Image.fromarray(to_eight_bits(values))
    return image


def _orientation(raw: Image.Image) -> int:
    """Read the EXIF orientation of a loaded image. Loading has already applied a TIFF's."""
    with suppress(Exception):  # Viewers show a photo as it is stored if its EXIF is damaged.
        return int(raw.getexif()[ExifTags.Base.Orientation])
    return 1
