import numpy as np
import pytest

from uniter.errors import UniterError
from uniter.extract import BoxRule
from uniter.extract.loop import DECODED_AHEAD, WAITING_BATCHES, find_regions


def test_each_item_gets_its_own_boxes_whatever_the_batches(grid, picture):
    sizes = [(80, 40), (50, 50), (80, 40), (80, 40), (50, 50)]

    def boxes(number, width, height):
        return np.array([[0, 0, (10 + number) / width, 10 / height]])

    regions = dict(find_regions(grid, range(5), lambda n: picture(n, sizes[n]), boxes, 2))

    assert list(regions) == [0, 2, 1, 4, 3]
    for number, size in enumerate(sizes):
        np.testing.assert_allclose(
            regions[number].boxes * (size * 2), [[0, 0, 10 + number, 10]], 1e-6
        )


def test_an_unusable_photo_is_raised_unless_it_is_handled(grid, picture):
    photos, errors = {"text": b"404", "picture": picture(0)}, {}
    with pytest.raises(UniterError, match="not an image"):
        list(find_regions(grid, photos, photos.get, BoxRule()))
    regions = find_regions(grid, photos, photos.get, BoxRule(), on_error=errors.__setitem__)
    assert (list(dict(regions)), list(errors)) == (["picture"], ["text"])


def test_images_of_rare_shapes_do_not_pile_up(grid, picture, monkeypatch):
    image = grid.resize(picture(0))
    pixels = image.pixels.repeat(1, 4, 1)
    monkeypatch.setattr(grid, "resize", lambda p: image._replace(pixels=pixels[:, : p.width]))
    widths = iter(range(32, 256))
    regions = find_regions(grid, widths, lambda width: picture(0, (width, 8)), BoxRule(), 2)
    assert next(regions)[0] == 32
    assert next(widths) == 32 + DECODED_AHEAD + 2 * WAITING_BATCHES + 1
