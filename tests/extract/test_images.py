import io
import struct

import numpy as np
import pytest
from PIL import Image

from uniter.errors import UniterError
from uniter.extract import decode_image


def test_exif_rotation_is_applied(picture, encode):
    image, exif = picture(0, (40, 20)), Image.Exif()
    exif[0x0112] = 6
    file = encode(image, exif=exif)
    for photo in (file, Image.open(io.BytesIO(file)), decode_image(file)):
        assert np.array_equal(decode_image(photo), np.rot90(image, -1))


@pytest.mark.parametrize(
    ("mode", "stored", "format", "shown"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", (255, 127, 127)),
        ("LA", (0, 51), "PNG", (204, 204, 204)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("I;16", 100 * 257, "TIFF", (100, 100, 100)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
    ],
)
def test_colours_are_those_a_viewer_shows(encode, mode, stored, format, shown):
    image = Image.new(mode, (8, 8), stored)
    for photo in (image, encode(image, format)):
        assert decode_image(photo).getpixel((4, 4)) == pytest.approx(shown, abs=1)


@pytest.mark.parametrize("mode", ["P", "I;16"])
def test_a_transparent_value_is_white(encode, mode):
    file = encode(Image.new(mode, (8, 8), 0), transparency=0)
    assert decode_image(file).getpixel((0, 0)) == (255, 255, 255)


def test_cmyk_follows_its_colour_profile(encode):
    """The profile prints any inks without black as Lab's middle grey, which is 119 in sRGB."""
    ramp, matrix = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    greys = bytes([128, 128, 128, 0, 128, 128]) * 8
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * ramp + greys + 3 * ramp
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    for inks, shown in {profile: (119, 119, 119), b"broken": (255, 0, 0)}.items():
        file = encode(red, "JPEG", icc_profile=inks)
        assert decode_image(file).getpixel((4, 4)) == pytest.approx(shown, abs=2)


def test_bad_files_are_named(tmp_path, picture, encode):
    files = {
        "is not an image": b"<html>404</html>",
        "truncated": encode(picture(0, (200, 200)), "JPEG")[:2000],
        "over 80,000,000 pixels": encode(Image.new("1", (9000, 9000))),
    }
    for problem, content in files.items():
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(UniterError, match=rf"bad\.jpg.*{problem}"):
            decode_image(tmp_path / "bad.jpg")
