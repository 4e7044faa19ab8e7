"""Every photo is decoded here, into an upright picture in 8-bit RGB that can be seen."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageSequence, PngImagePlugin

from uniter.errors import UniterError

# Phones take photos of 200 million.
MAX_PIXELS = 250_000_000
# Of a PNG's text and colour profile. Editors keep their whole history there.
MAX_METADATA_BYTES = 2**27
# Above this, `decode_reduced` shrinks a photo, keeping a short side of `REDUCED_SIDE` or more.
LARGE_PIXELS, REDUCED_SIDE = 80_000_000, 2048
MAX_BLANK_FRAMES = 30
# Grey levels below this cannot be told from black.
MASK_LEVELS = 8
# What white is in pictures of more than 8 bits. Their files do not say which applies.
USUAL_WHITES = (1, 255, 65535)
# A picture that spans less than this share of the way from black to white is all but blank.
MIN_CONTRAST = 1 / 8
# The share of the darkest and of the lightest pixels that may be dead or hot.
OUTLIERS = 0.001
# A grey level from which a pixel cannot be told from a white background.
NEARLY_WHITE = 230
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
_PILLOW_LIMITS = {
    (Image, "MAX_IMAGE_PIXELS"): MAX_PIXELS,
    (PngImagePlugin, "MAX_TEXT_CHUNK"): MAX_METADATA_BYTES,
    (PngImagePlugin, "MAX_TEXT_MEMORY"): MAX_METADATA_BYTES,
}
_LIMITS_LOCK = threading.Lock()
# The program's own limits, once for each decoding in progress.
_saved_limits: list[list[int | None]] = []


class Decoded(NamedTuple):
    """A decoded picture, with the width and height of its upright photo, which may be larger."""

    image: Image.Image
    size: tuple[int, int]


def decode_image(photo: Photo, name: str = "The file") -> Image.Image:
    """Decode a photo at its full size. Errors call it `name`, unless it is a path."""
    return _decode(photo, name, reduce=False).image


def decode_reduced(photo: Photo, name: str = "The file") -> Decoded:
    """Decode a photo like `decode_image`, but a very large one at a fraction of its size."""
    return _decode(photo, name, reduce=True)


def as_png(image: Image.Image, name: str) -> bytes:
    """Return a file that decodes to the same picture as this image does."""
    decode_image(image, name).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _decode(photo: Photo, name: str, reduce: bool) -> Decoded:
    if not isinstance(photo, Photo):
        photo = _from_array(photo)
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


def _from_array(array: Any) -> Image.Image:
    """Convert a NumPy array or a tensor [H, W], [H, W, channels] or [channels, H, W]."""
    if not hasattr(array, "__array__"):
        raise UniterError(f"Give an image as a path, bytes, PIL image or array, not {type(array)}.")
    if hasattr(array, "detach"):  # NumPy can read neither a GPU nor bf16
        array = (array.float() if array.is_floating_point() else array).detach().cpu()
    values, channels = np.atleast_3d(np.asarray(array)), (1, 3, 4)
    is_picture = values.ndim == 3 and array.ndim > 1 and values.size and values.dtype.kind in "uif"
    if is_picture and values.shape[2] not in channels:
        values = values.transpose(1, 2, 0)
    if not (
        is_picture and values.shape[2] in channels and 0 <= values.min() <= values.max() <= 255
    ):
        raise UniterError(
            f"An image is an array {list(array.shape)}. Give [H, W], [H, W, 3] or [3, H, W], with "
            "values from 0 to 255 or floats from 0 to 1, and not normalised."
        )
    if values.dtype.kind == "f":
        values = (values * (255 if values.max() <= 1 else 1)).round()
    return Image.fromarray((values[..., 0] if values.shape[2] == 1 else values).astype(np.uint8))


@contextmanager
def raised_limits() -> Iterator[None]:
    """Raise Pillow's limits, which are global, until the last thread that entered has left."""
    with _LIMITS_LOCK:
        current = [getattr(*setting) for setting in _PILLOW_LIMITS]
        _saved_limits.append(_saved_limits[0] if _saved_limits else current)
        for (setting, needed), saved in zip(_PILLOW_LIMITS.items(), _saved_limits[0], strict=True):
            setattr(*setting, saved and max(saved, needed))
    try:
        yield
    finally:
        with _LIMITS_LOCK:
            limits = _saved_limits.pop()
            if not _saved_limits:
                for setting, saved in zip(_PILLOW_LIMITS, limits, strict=True):
                    setattr(*setting, saved)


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


def _orientation(raw: Image.Image) -> int:
    """Read the EXIF orientation of a loaded image. Loading has already applied a TIFF's."""
    with suppress(Exception):  # Viewers show a photo as it is stored if its EXIF is damaged.
        return int(raw.getexif()[ExifTags.Base.Orientation])
    return 1


def _load_rgb(raw: Image.Image) -> Image.Image:
    # Of colours in 16 bits, Pillow keeps the upper 8, which a 12-bit camera leaves nearly empty.
    is_cut = re.search(r"(RGB[AXa]?|LA);16[BLN]", str(getattr(raw, "tile", "")))
    # A mask numbers its parts from 0, and so is black.
    is_mask = raw.mode == "L" and raw.format != "JPEG" and 0 < np.asarray(raw).max() < MASK_LEVELS
    image = _to_rgb(raw)
    if is_cut or is_mask:
        if not (values := np.asarray(image)).any():
            raise ValueError("the upper 8 bits of its 16-bit colours are all zero")
        if 0 < np.ptp(values) < MIN_CONTRAST * 255:
            return Image.fromarray(_to_eight_bits(values))
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    """Return a new image in RGB, without transparency."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values, transparent = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(_to_eight_bits(values))
        if transparent is not None:
            image.putalpha(Image.fromarray(values != transparent))
    if image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            profiles = io.BytesIO(inks), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.mode == "La":  # Pillow has no direct way from there to RGBA.
        image = image.convert("LA")
    if image.has_transparency_data:
        image = _on_background(image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale values by a usual white if the picture then shows, or else stretch their range."""
    black, white = _value_range(values)
    with np.errstate(over="ignore"):
        levels = np.nan_to_num((values - black) / (white - black)).clip(0, 1) * 255
    return levels.round().astype(np.uint8)


def _value_range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise ValueError("none of its pixels is a finite number")
    lowest, low, high, highest = np.quantile(
        finite, (0, OUTLIERS, 1 - OUTLIERS, 1), method="nearest", overwrite_input=True
    ).tolist()
    if low == high:
        low, high = lowest, highest
    if low == high:
        return 0.0, 1.0 if values.dtype.kind == "f" else 65535.0
    for white in USUAL_WHITES:
        if 0 <= low < high <= white and high - low >= MIN_CONTRAST * white:
            return 0.0, float(white)
    return float(low), float(high)


def _on_background(image: Image.Image) -> Image.Image:
    """Put an RGBA image on white, or on grey where white would hide nearly all of it."""
    alpha, greys = np.asarray(image.getchannel("A")), np.asarray(image.convert("L"))
    if 0 < (peak := alpha.max()) < MIN_CONTRAST * 255:  # It counts to 1, or has 12 bits of 16.
        alpha = alpha * (255 // peak)
        image.putalpha(Image.fromarray(alpha))
    opaque, light = int(alpha.sum()), int(alpha.sum(where=greys >= NEARLY_WHITE))
    if not opaque and np.ptp(greys):  # Some programs leave a fourth channel at zero, unused.
        return image
    # White loses the difference between the light and the clear parts, and keeps the rest.
    lost, kept = min(light, 255 * alpha.size - opaque), opaque - light
    background = Image.new("RGBA", image.size, "grey" if lost > 9 * kept else "white")
    return Image.alpha_composite(background, image)
