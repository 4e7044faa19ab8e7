"""A task, opened on examples that a caller gives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from uniter.data.corpus import open_corpus
from uniter.data.example_data import RequiredColumns
from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.inference.given import Example, GivenData, MemoryStore, given_columns
from uniter.inference.matching import Match, MatchOrFill
from uniter.inference.regions import RegionFinder
from uniter.inference.text import TextEncoder
from uniter.model.config import UniterConfig
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.registry import PRETRAINING, TASKS, stored_settings
from uniter.tasks.task import Sharding
from uniter.train.start import room_for_wordpieces

MATCHING: dict[str, type[DownstreamTask]] = {"retrieval": Match, PRETRAINING: MatchOrFill}


def task_name(config: UniterConfig) -> str:
    return (config.task or {}).get("name") or PRETRAINING


def task_class(config: UniterConfig) -> type[DownstreamTask]:
    if found := (TASKS | MATCHING).get(name := task_name(config)):
        return found
    raise UniterError(
        f"This model's task, {name!r}, is not one of uniter's. Load it from Python, after the "
        "code that adds it to TASKS."
    )


def required_columns(config: UniterConfig, given: set[str]) -> RequiredColumns:
    """What the model reads of an example that has the texts `given`."""
    kind = task_class(config)
    texts = {
        n: c for n, c in kind.required.texts.items() if n in given or n not in kind.optional_texts
    }
    required = replace(kind.required, texts=texts, vectors=config.vector_names)
    return required if config.has_encoder else replace(required, texts={}, images=0)


def open_task(config: UniterConfig, data: GivenData) -> DownstreamTask:
    kind, stored = task_class(config), (config.task or {}) | {"name": task_name(config)}
    settings = stored_settings(kind, stored)
    room = room_for_wordpieces(config, data.required.texts_per_sequence)
    return kind(settings, config, open_corpus(data, data.all_rows, room), Sharding(0, 1, 0))


def open_examples(
    config: UniterConfig,
    examples: Sequence[Example],
    encoder: TextEncoder | None,
    finder: RegionFinder,
) -> DownstreamTask:
    """Its corpus numbers the examples in their order. `Predictor.__call__` says what one holds."""
    given = {key for each in examples for key, value in each.items() if value is not None}
    required = required_columns(config, given)
    wanted = {
        *required.texts,
        *["vectors"] * bool(required.vectors),
        *["image", "boxes"] * required.images,
    }
    unknown = {name for each in examples for name in each.get("vectors") or ()} - set(
        required.vectors
    )
    if extra := sorted(given - wanted) or sorted(unknown):
        takes = ", ".join(
            sorted(wanted - {"vectors"}) + [f"the vector {n}" for n in required.vectors]
        )
        raise UniterError(f"This model has no use for {extra[0]}. It takes {takes}.")
    columns, keep_masks = given_columns(examples, required), task_class(config).keeps_masks
    data = GivenData(columns, config, required, encoder, "example {}".format, keep_masks)
    if required.images:
        find = _regions_by_store if required.store_per_image else _regions
        regions = find(examples, required, finder)
        data.set_images([MemoryStore(regions)], np.arange(len(regions)).reshape(len(examples), -1))
    return open_task(config, data)


def _regions(
    examples: Sequence[Example], required: RequiredColumns, finder: RegionFinder
) -> list[Regions]:
    images: list[Any] = []
    boxes: list[Any] = []
    for example in examples:
        own, own_boxes = _images(example), example.get("boxes")
        if len(own) != required.images:
            raise UniterError(
                f"This model takes {required.images} image(s) at once, not {len(own)}."
            )
        if required.images == 1 or own_boxes is None:
            own_boxes = [own_boxes] * required.images
        elif len(own_boxes) != required.images:
            raise UniterError(f"Give {required.images} lists of boxes: one for each image.")
        images += own
        boxes += own_boxes
    return finder.find(images, boxes)


def _regions_by_store(
    examples: Sequence[Example], required: RequiredColumns, finder: RegionFinder
) -> list[Regions]:
    """One photo is read once for each store of training: at supplied boxes, or at detected ones."""
    images = list(map(_images, examples))
    if any(isinstance(image, Regions) for own in images for image in own):
        count = len(finder.config.box_settings or images[0][: required.images])
        if any(len(own) != count for own in images):
            raise UniterError(f"Give one photo, or its ready features from {count} store(s).")
        return _regions(examples, replace(required, images=count), finder)
    if any(len(own) != 1 for own in images):
        raise UniterError("This model takes one photo at once.")
    columns = []
    for store in finder.stores(required.store_per_image):
        boxes = [each.get("boxes") if finder.takes_boxes(store) else None for each in examples]
        columns.append(finder.find([photo for [photo] in images], boxes, store))
    return [regions for row in zip(*columns, strict=True) for regions in row]


def _images(example: Example) -> list[Any]:
    image = example.get("image")
    return list(image) if isinstance(image, list | tuple) else [] if image is None else [image]
