"""The one loop from photos to regions, which `extract`, `predict` and `search` all use.

Threads decode and resize photos ahead of the detector, which takes them in batches of one shape.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from uniter.data.store import Regions
from uniter.extract.box_rule import BoxRule
from uniter.extract.decode import Photo, decode_reduced
from uniter.extract.detectors.base import Detector, Resized

BATCH_SIZE = 8
DECODING_THREADS = 4
DECODED_AHEAD = 64
# How many batches' worth of images may wait for others of their shape.
WAITING_BATCHES = 16


class _Loaded[Item](NamedTuple):
    item: Item
    image: Resized
    boxes: np.ndarray | None


def find_regions[Item](
    detector: Detector,
    items: Iterable[Item],
    read: Callable[[Item], Photo],
    boxes: BoxRule | Callable[[Item, int, int], np.ndarray],
    batch_size: int = BATCH_SIZE,
    on_error: Callable[[Item, Exception], None] | None = None,
    soft_labels: bool = False,
) -> Iterator[tuple[Item, Regions]]:
    """Yield each item with the regions of its photo, in no fixed order and in bounded memory.

    Args:
        items: whatever stands for the photos, such as files or row numbers.
        read: returns an item's photo. Several threads call it.
        boxes: a rule for the detector's own boxes, or a function that takes an item and its
            photo's width and height, and returns normalised boxes [n, 4].
        on_error: takes an item whose photo or boxes are unusable, which is then skipped.
            Without it, the error is raised.
        soft_labels: whether they are needed. Only pretraining reads them.
    """
    detector = detector if soft_labels else detector.without_soft_labels()
    rule = boxes if isinstance(boxes, BoxRule) else None

    def load(item: Item) -> Resized:
        picture, (width, height) = decode_reduced(read(item))
        return detector.resize(picture)._replace(width=width, height=height)

    def usable() -> Iterator[_Loaded[Item]]:
        for item, future in map_ahead(load, items):
            try:
                image = future.result()
                corners = boxes(item, image.width, image.height) if callable(boxes) else None
            except Exception as error:
                if on_error is None:
                    raise
                on_error(item, error)
            else:
                yield _Loaded(item, image, corners)

    for batch in _batch_by_shape(usable(), batch_size):
        batch_items, images, supplied = zip(*batch, strict=True)
        yield from zip(batch_items, detector(images, rule or supplied), strict=True)


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Future[Result]]]:
    """Yield each item in order with its future result, while threads work a few items ahead."""
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        futures = ((item, pool.submit(function, item)) for item in items)
        ahead = deque(islice(futures, DECODED_AHEAD))
        while ahead:
            ahead.extend(islice(futures, 1))
            yield ahead.popleft()


def _batch_by_shape(photos: Iterable[_Loaded], batch_size: int) -> Iterator[list[_Loaded]]:
    waiting: dict[torch.Size, list[_Loaded]] = {}
    for photo in photos:
        waiting.setdefault(photo.image.pixels.shape, []).append(photo)
        fullest = max(waiting, key=lambda shape: len(waiting[shape]))
        is_crowded = sum(map(len, waiting.values())) > WAITING_BATCHES * batch_size
        if is_crowded or len(waiting[fullest]) == batch_size:
            yield waiting.pop(fullest)
    yield from waiting.values()
