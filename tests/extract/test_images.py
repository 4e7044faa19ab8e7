import numpy as np
import pytest
from PIL import Image

from uniter.errors import UniterError
from uniter.extract import decode_image


def test_exif_rotation_is_applied(picture, encode):
    image, exif = picture(0, (40, 20)), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decode_image(encode(image, exif=exif)), np.rot90(image, -1))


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
    image = decode_image(encode(Image.new(mode, (8, 8), stored), format))
    assert image.getpixel((4, 4)) == pytest.approx(shown, abs=1)


def test_a_transparent_palette_entry_is_white(encode):
    file = encode(Image.new("P", (8, 8), 0), transparency=0)
    assert decode_image(file).getpixel((0, 0)) == (255, 255, 255)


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
