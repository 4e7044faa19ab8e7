import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.extract import SuppliedBoxes, decode, decode_image, extract
from uniter.extract.decode import raised_limits


def square(inside, outside, dtype):
    values = np.full((64, 64, *np.shape(inside)), outside, dtype)
    values[16:48, 16:48] = inside
    return values


def contrast(photo):
    greys = decode_image(photo).convert("L")
    return greys.getpixel((32, 32)) - greys.getpixel((4, 4))


def png(rows, width, height):
    """Pillow cannot write 16-bit colours, nor a header without its pixels."""
    header = struct.pack(">IIBB3x", width, height, 16, 2)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def png_of_16_bit_colours(values):
    return png(b"".join(b"\0" + row.tobytes() for row in values.astype(">u2")), 64, 64)


def with_heif():
    pytest.importorskip("pillow_heif").register_heif_opener()


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
def test_every_orientation_is_turned_upright_once(picture, encode, format):
    if format == "HEIF":
        with_heif()
    for orientation in range(1, 9):
        image = picture(0, (80, 40))
        image.info["exif"] = exif_of(orientation)
        upright = ImageOps.exif_transpose(image)
        file = encode(picture(0, (80, 40)), format, exif=exif_of(orientation))
        for photo in (file, Image.open(io.BytesIO(file)), decode_image(file)):
            decoded, size = decode.decode_reduced(photo)
            assert decoded.size == size == upright.size
            assert np.abs(np.asarray(decoded, int) - upright).mean() < 10


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_odd_exif_does_not_cost_the_photo(picture, encode, format):
    def exif(*tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)

    sizes = {
        exif((274, 3, 1, b"\6"), (282, 2, 3, b"72")): (64, 96),  # a resolution as text
        exif((274, 3, 1, b"\6"), (34665, 4, 1, b"\xff" * 4)): (64, 96),  # a pointer to nowhere
        exif((274, 2, 2, b"6")): (64, 96),
        exif((274, 3, 1, b"\x63")): (96, 64),
        b"Exif\0\0nonsense": (96, 64),
    }
    for tags, size in sizes.items():
        assert decode_image(encode(picture(0, (96, 64)), format, exif=tags)).size == size


@pytest.mark.parametrize(
    ("inside", "outside", "dtype", "format"),
    [
        (200, 40, "f4", "TIFF"),
        (0.002, 0.001, "f4", "TIFF"),
        (-1, -3.4e38, "f4", "TIFF"),
        (0.9, np.nan, "f4", "TIFF"),
        (100, 10, "i4", "TIFF"),
        (9e6, 1e6, "i4", "TIFF"),
        (40, -1000, "i4", "TIFF"),
        (4000, 200, "u2", "PNG"),
        (29_500, 29_000, ">u2", "TIFF"),
        (1000, 50, "u2", "PPM"),
        ((255, 255, 255, 255), 0, "u1", "PNG"),
        ((250, 250, 240, 255), 0, "u1", "WEBP"),
        ((255, 255), (255, 0), "u1", "PNG"),
        ((200, 200, 200, 0), 0, "u1", "TIFF"),
        ((200, 200, 200, 1), (0, 0, 0, 1), "u1", "PNG"),
        (1, 0, "u1", "PNG"),
    ],
)
def test_a_picture_of_any_range_can_be_seen(encode, inside, outside, dtype, format):
    assert contrast(encode(Image.fromarray(square(inside, outside, dtype)), format)) > 80


def test_a_hot_pixel_does_not_darken_the_rest(encode):
    values = square(4000, 200, "u2")
    values[0, 0] = 65535
    assert contrast(encode(Image.fromarray(values))) > 200


@pytest.mark.parametrize(("inside", "outside"), [((4000, 3000, 4000), 200), ([30_000] * 3, 29_000)])
def test_colours_that_use_few_of_16_bits_can_be_seen(inside, outside):
    assert contrast(png_of_16_bit_colours(square(inside, outside, int))) > 150


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_white_drawing_in_a_transparent_palette_can_be_seen(encode, format):
    image = Image.fromarray(square(1, 0, "u1"))
    image.putpalette([0, 0, 0, 255, 255, 255])
    assert contrast(encode(image, format, transparency=0)) > 80


def test_pictures_that_show_keep_their_levels(encode):
    page = square((0, 0, 0, 255), 255, "u1")
    page[0, 0] = 0
    for values, inside, outside in [
        (square(100 * 257, 20 * 257, "u2"), 100, 20),
        (square(0.6, 0.2, "f4"), 153, 51),
        (square(9, 3, "u1"), 9, 3),
        (square((90, 90, 90, 255), 0, "u1"), 90, 255),
        (page, 0, 255),
    ]:
        decoded = np.asarray(decode_image(encode(Image.fromarray(values), "TIFF")))
        assert np.array_equal(decoded, square([inside] * 3, outside, "u1"))


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_is_shown(mode):
    image = Image.new(mode, (64, 64), 0)
    image.paste(
        200 if len(image.getbands()) == 1 else (200,) * len(image.getbands()), (16, 16, 48, 48)
    )
    if mode in ("P", "PA"):
        image.putpalette([0, 0, 0] * 200 + [90, 90, 90])
    assert abs(contrast(image)) > 10


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "TIFF"])
def test_of_several_frames_the_first_that_shows_anything_is_taken(encode, format):
    blank, first, second = (
        Image.fromarray(square([inside] * 3, outside, "u1"))
        for inside, outside in [(0, 0), (255, 0), (0, 255)]
    )
    for frames in ([first, second], [blank, first, second]):
        assert contrast(encode(frames[0], format, save_all=True, append_images=frames[1:])) > 200


def test_large_png_chunks_are_read(picture, encode):
    (text := PngInfo()).add_text("Comment", "x" * 1_500_000, zip=True)
    for options in ({"pnginfo": text}, {"icc_profile": bytes(1_500_000)}):
        assert np.array_equal(decode_image(encode(picture(0), **options)), picture(0))


def test_the_program_keeps_its_own_limits(picture, encode, monkeypatch):
    (text := PngInfo()).add_text("Comment", "x" * 1_500_000, zip=True)
    file = encode(picture(0), pnginfo=text)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with raised_limits():  # as another thread that decodes
        decode_image(file)
        Image.open(io.BytesIO(file))
    assert Image.MAX_IMAGE_PIXELS == 10
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(file))


def test_heic_is_extracted(tmp_path, picture, encode, grid):
    with_heif()
    (tmp_path / "IMG_1.HEIC").write_bytes(encode(picture(0), "HEIF"))
    assert extract(tmp_path, tmp_path / "out", grid).extracted == 1


def test_a_200_megapixel_photo_keeps_its_size_and_boxes(tmp_path, grid):
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "1.jpg", exif=exif_of(6))
    assert decode.decode_reduced(tmp_path / "1.jpg").image.size == (3060, 4080)
    (tmp_path / "boxes.csv").write_text("image,x1,y1,x2,y2\n1.jpg,6120,4080,12240,16320\n")
    extract(tmp_path, tmp_path / "out", grid, SuppliedBoxes(tmp_path / "boxes.csv"))
    regions = FeatureStore(tmp_path / "out")[0]
    assert (regions.width, regions.height) == (12_240, 16_320)
    assert regions.boxes.tolist() == [[0.5, 0.25, 1, 1]]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_only_large_photos_are_reduced(picture, encode, monkeypatch, format):
    monkeypatch.setattr(decode, "LARGE_PIXELS", 160 * 80)
    monkeypatch.setattr(decode, "REDUCED_SIDE", 20)
    ordinary, large = (encode(picture(0, size), format) for size in [(160, 80), (164, 80)])
    assert decode.decode_reduced(ordinary).image == decode_image(ordinary)
    for photo in (large, callers := Image.open(io.BytesIO(large))):
        image, size = decode.decode_reduced(photo)
        assert (image.size, size) == ((41, 20), (164, 80))
    assert callers.size == decode_image(large).size == (164, 80)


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


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_files_are_named(tmp_path, picture, encode):
    files = {
        "is not an image": b"<html>404</html>",
        "truncated": encode(picture(0, (200, 200)), "JPEG")[:2000],
        "over 250,000,000 pixels": png(b"", 16_000, 16_000),
        "finite": encode(Image.new("F", (8, 8), np.nan), "TIFF"),
        "16-bit colours": png_of_16_bit_colours(square((200, 40, 40), 10, int)),
    }
    for problem, content in files.items():
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(UniterError, match=rf"bad\.jpg.*{problem}"):
            decode_image(tmp_path / "bad.jpg")
