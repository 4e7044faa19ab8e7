"""A task, opened on examples that a caller gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from uniter.data.corpus import Corpus
from uniter.data.dataset import RequiredColumns
from uniter.data.examples import VECTOR_PREFIX
from uniter.data.memory import MemoryData, MemoryStore
from uniter.data.packing import Sharding
from uniter.data.store import Regions
from uniter.data.tokens import TextEncoder
from uniter.data.vectors import VectorColumn
from uniter.errors import UniterError
from uniter.inference.regions import RegionFinder
from uniter.model.config import UniterConfig
from uniter.tasks.registry import find_task, task_name
from uniter.tasks.task import Task

Example = Mapping[str, Any]


def task_class(config: UniterConfig) -> type[Task]:
    return find_task(task_name(config))


def required_columns(config: UniterConfig, given: set[str]) -> RequiredColumns:
    """What the model reads of an example that has the texts `given`."""
    kind = task_class(config)
    texts = {
        n: c for n, c in kind.required.texts.items() if n in given or n not in kind.optional_texts
    }
    required = replace(kind.required, texts=texts, vectors=config.vector_names)
    return required if config.has_encoder else replace(required, texts={}, images=0)


def open_data(
    config: UniterConfig, table: pa.Table, encoder: TextEncoder | None, place: Callable[[int], str]
) -> MemoryData:
    """Check a table's texts and ready vectors against the model. Its images are still to come."""
    required = required_columns(config, set(table.column_names))
    data = MemoryData(table, required, encoder, place, task_class(config).keeps_masks)
    for vector in (config.fusion or {}).get("vectors", []):
        name, width = vector["name"], len(vector["mean"])
        if (actual := VectorColumn(data, name, data.all_rows).width) != width:
            raise UniterError(f"This model needs the vector {name!r} {width} wide, not {actual}.")
    return data


def open_task(config: UniterConfig, data: MemoryData) -> Task:
    task = task_class(config)
    corpus = Corpus(data, data.all_rows, task.max_wordpieces(config))
    return task.from_config(config, corpus, Sharding(0, 1, 0))


def open_examples(
    config: UniterConfig,
    examples: Sequence[Example],
    encoder: TextEncoder | None,
    finder: RegionFinder,
) -> Task:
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
    data = open_data(config, pa.table(_columns(examples, required)), encoder, "example {}".format)
    if required.images:
        find = _regions_by_store if required.store_per_image else _regions
        regions = find(examples, required, finder)
        data.set_images(MemoryStore(regions), np.arange(len(regions)).reshape(len(examples), -1))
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


def _columns(examples: Sequence[Example], required: RequiredColumns) -> dict[str, pa.Array]:
    """The texts and ready vectors of examples that come from Python."""
    columns = {}
    for name, count in required.texts.items():
        values = [example.get(name) for example in examples]
        for value in values:
            texts: Any = [value] if count == 1 else value if isinstance(value, list | tuple) else []
            if len(texts) != count or not all(isinstance(text, str) for text in texts):
                wanted = "a string" if count == 1 else f"a list of {count} strings"
                raise UniterError(f"This model needs {name}, as {wanted}.")
            if any(text != text.encode(errors="replace").decode() for text in texts):
                raise UniterError(f"The {name} is not valid Unicode. Give it as UTF-8.")
        columns[name] = pa.array(values)
    for name in required.vectors:
        steps = [_steps(name, (example.get("vectors") or {}).get(name)) for example in examples]
        columns[VECTOR_PREFIX + name] = pa.array(steps, pa.list_(pa.list_(pa.float32())))
    return columns


def _steps(name: str, vector: Any) -> list[np.ndarray]:
    problem = f"This model needs the vector {name!r}, as finite numbers [d] or [steps, d]."
    try:
        with np.errstate(over="ignore"):
            values = np.asarray(vector, np.float32)
    except (TypeError, ValueError) as error:
        raise UniterError(problem) from error
    if values.ndim not in (1, 2) or not np.isfinite(values).all():
        raise UniterError(problem)
    return list(np.atleast_2d(values))
