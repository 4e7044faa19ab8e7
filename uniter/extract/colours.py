"""Pixels of any mode and depth, converted to 8-bit RGB in which the picture can be seen."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms

# What white is in pictures of more than 8 bits. Their files do not say which applies.
USUAL_WHITES = (1, 255, 65535)
# A picture that spans less than this share of the way from black to white is all but blank.
MIN_CONTRAST = 1 / 8
# The share of the darkest and of the lightest pixels that may be dead or hot.
OUTLIERS = 0.001
# A grey level from which a pixel cannot be told from a white background.
NEARLY_WHITE = 230


def to_rgb(image: Image.Image) -> Image.Image:
    """Return a new image in RGB, without transparency."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values, transparent = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(to_eight_bits(values))
        if transparent is not None:
            image.putalpha(Image.fromarray(values != transparent))
    if image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(inks), screen, outputMode="RGB")
                or image
            )
    if image.mode == "La":  # Pillow has no direct way from there to RGBA.
        image = image.convert("LA")
    if image.has_transparency_data:
        image = _on_background(image.convert("RGBA"))
    return image.convert("RGB")


def to_eight_bits(values: np.ndarray) -> np.ndarray:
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
    if 0 < (most := alpha.max()) < MIN_CONTRAST * 255:  # It counts to 1, or has 12 bits of 16.
        alpha = alpha * (255 // most)
        image.putalpha(Image.fromarray(alpha))
    opaque, light = int(alpha.sum()), int(alpha.sum(where=greys >= NEARLY_WHITE))
    if not opaque and np.ptp(greys):  # Some programs leave a fourth channel at zero, unused.
        return image
    # White loses the difference between the light and the clear parts, and keeps the rest.
    lost, kept = min(light, 255 * alpha.size - opaque), opaque - light
    background = Image.new("RGBA", image.size, "grey" if lost > 9 * kept else "white")
    return Image.alpha_composite(background, image)
