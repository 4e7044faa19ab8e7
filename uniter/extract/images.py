"""Decoding an image into the RGB picture that a viewer would show."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from uniter.errors import UniterError

# Below Pillow's own limit, at which it starts to warn.
MAX_PIXELS = 80_000_000
# Pillow knows more, and hands some of them (EPS) to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
SUFFIXES = frozenset(
    suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS
)

Photo = bytes | Path | str | Image.Image

# A PIL image reads its file on first use, and two threads may hold the same one.
_CALLERS_IMAGES = threading.Lock()


def decode_image(photo: Photo, name: str = "The file") -> Image.Image:
    """Upright by its EXIF tag, eight bits a channel, on white where it is transparent.

    Args:
        name: what an error calls a photo that is not a path.
    """
    if not isinstance(photo, Photo):
        raise UniterError(f"Give an image as a path, bytes or PIL image, not {type(photo)}.")
    name = str(photo) if isinstance(photo, Path | str) else name
    too_large = f"is over {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with _opened(photo) as raw:
            if not 0 < raw.width * raw.height <= MAX_PIXELS:
                problem = too_large if all(raw.size) else "is empty."
                raise UniterError(f"{name}, at {raw.width}x{raw.height}, {problem}")
            return _to_rgb(ImageOps.exif_transpose(raw))
    except UniterError:
        raise
    except FileNotFoundError as error:
        raise UniterError(f"{name} does not exist. Check the path.") from error
    except Image.DecompressionBombError as error:
        raise UniterError(f"{name} {too_large}") from error
    except Image.UnidentifiedImageError as error:
        raise UniterError(f"{name} is not an image. Give {', '.join(FORMATS)}.") from error
    except Exception as error:  # Pillow's decoders raise nearly every type on damaged files.
        raise UniterError(f"{name} cannot be decoded: {error}. Copy or save it again.") from error


@contextmanager
def _opened(photo: Photo) -> Iterator[Image.Image]:
    if isinstance(photo, Image.Image):
        with _CALLERS_IMAGES:
            yield photo
        return
    source = io.BytesIO(photo) if isinstance(photo, bytes) else photo
    with Image.open(source, formats=FORMATS) as image:
        yield image


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips these modes at 255 instead of scaling them.
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        levels = (values / white).clip(0, 1) * 255
        levels[values == image.info.get("transparency", np.nan)] = 255
        image = Image.fromarray(levels.round().astype(np.uint8))
    if image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(inks), screen, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")
