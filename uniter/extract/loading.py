"""SHIM: delete once inference uses `loop.find_regions` and `loop.map_ahead`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch
from PIL import Image

from uniter.extract.decode import Photo, decode_reduced
from uniter.extract.detectors.base import Resized
from uniter.extract.sources import SourceFile

DECODING_THREADS = 4
DECODED_AHEAD = 64
# How many batches' worth of images may wait for others of their shape.
WAITING_BATCHES = 16


def load_image(photo: Photo, resize: Callable[[Image.Image], Resized]) -> Resized:
    """Decode a photo and scale it for a detector, recording the photo's true size."""
    image, (width, height) = decode_reduced(photo)
    return resize(image)._replace(width=width, height=height)


def load_images(
    files: Sequence[SourceFile],
    resize: Callable[[Image.Image], Resized],
    on_unreadable: Callable[[SourceFile, BaseException], None],
    check_size: Callable[[str, int, int], None] | None = None,
) -> Iterator[tuple[str, Resized]]:
    """Yield the key and pixels of each readable image, in order.

    Args:
        check_size: given a key, width and height, raises if the image is to count as unreadable.
    """

    def load(file: SourceFile) -> Resized:
        image = load_image(file.read(), resize)
        if check_size:
            check_size(file.key, image.width, image.height)
        return image

    for file, future in zip(files, map_ahead(load, files), strict=True):
        if error := future.exception():
            on_unreadable(file, error)
        else:
            yield file.key, future.result()


def map_ahead[Key, Result](
    function: Callable[[Key], Result], items: Iterable[Key]
) -> Iterator[Future[Result]]:
    """In order, with threads working a bounded number of items ahead."""
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        futures = (pool.submit(function, item) for item in items)
        ahead = deque(islice(futures, DECODED_AHEAD))
        while ahead:
            ahead.extend(islice(futures, 1))
            yield ahead.popleft()


def batch_by_shape[Key](
    images: Iterable[tuple[Key, Resized]], batch_size: int
) -> Iterator[dict[Key, Resized]]:
    waiting: dict[torch.Size, dict[Key, Resized]] = {}
    for key, image in images:
        waiting.setdefault(image.pixels.shape, {})[key] = image
        fullest = max(waiting, key=lambda shape: len(waiting[shape]))
        crowded = sum(map(len, waiting.values())) > WAITING_BATCHES * batch_size
        if crowded or len(waiting[fullest]) == batch_size:
            yield waiting.pop(fullest)
    yield from waiting.values()
