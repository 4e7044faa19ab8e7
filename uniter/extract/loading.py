"""Images decoded ahead of the detector, and gathered into batches of one shape."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from PIL import Image

from uniter.extract.detectors.base import Resized
from uniter.extract.images import decode_image
from uniter.extract.sources import SourceFile

DECODING_THREADS = 4
DECODED_AHEAD = 64
# How many batches' worth of images may wait for others of their shape.
WAITING_BATCHES = 16


def load_images(
    files: Sequence[SourceFile],
    resize: Callable[[Image.Image], Resized],
    on_unreadable: Callable[[SourceFile, BaseException], None],
) -> Iterator[tuple[str, Resized]]:
    """The key and pixels of each readable image, in order."""

    def load(file: SourceFile) -> Resized:
        return resize(decode_image(file.read()))

    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        futures = (pool.submit(load, file) for file in files)
        ahead = deque(islice(futures, DECODED_AHEAD))
        for file in files:
            future = ahead.popleft()
            ahead.extend(islice(futures, 1))
            if error := future.exception():
                on_unreadable(file, error)
            else:
                yield file.key, future.result()


def batch_by_shape(
    images: Iterable[tuple[str, Resized]], batch_size: int
) -> Iterator[dict[str, Resized]]:
    waiting: dict[torch.Size, dict[str, Resized]] = {}
    for key, image in images:
        waiting.setdefault(image.pixels.shape, {})[key] = image
        fullest = max(waiting, key=lambda shape: len(waiting[shape]))
        crowded = sum(map(len, waiting.values())) > WAITING_BATCHES * batch_size
        if crowded or len(waiting[fullest]) == batch_size:
            yield waiting.pop(fullest)
    yield from waiting.values()
