"""Decoding an image file into the RGB picture that a viewer would show."""

import io
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from uniter.errors import UniterError

# Below Pillow's own limit, at which it starts to warn.
MAX_PIXELS = 80_000_000
# Pillow knows more, and hands some of them (EPS) to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
SUFFIXES = frozenset(
    suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS
)


Photo = bytes | Path | str | Image.Image


def decode_image(photo: Photo) -> Image.Image:
    """Upright by its EXIF tag, eight bits a channel, on white where it is transparent."""
    if not isinstance(photo, Photo):
        raise UniterError(
            f"Give an image as a path, bytes or a PIL image, not {type(photo).__name__}."
        )
    name = photo if isinstance(photo, Path | str) else "The file"
    try:
        with _opened(photo) as raw:
            if raw.width * raw.height > MAX_PIXELS:
                raise ValueError(f"{raw.width}x{raw.height} is over {MAX_PIXELS:,} pixels")
            return _to_rgb(ImageOps.exif_transpose(raw))
    except FileNotFoundError as error:
        raise UniterError(f"{name} does not exist. Check the path.") from error
    except Image.UnidentifiedImageError as error:
        raise UniterError(f"{name} is not an image. Give {', '.join(FORMATS)}.") from error
    except Exception as error:  # Pillow's decoders raise nearly every type on damaged files.
        raise UniterError(f"{name} cannot be decoded: {error}.") from error


def _opened(photo: Photo) -> AbstractContextManager[Image.Image]:
    if isinstance(photo, Image.Image):
        return nullcontext(photo)  # it is the caller's to close
    return Image.open(io.BytesIO(photo) if isinstance(photo, bytes) else photo, formats=FORMATS)


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips these modes at 255 instead of scaling them.
    if image.mode.startswith(("I", "F")):
        white = 1 if image.mode == "F" else 65535
        levels = (np.asarray(image) / white).clip(0, 1) * 255
        image = Image.fromarray(levels.round().astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")
