"""Checking a caller's examples against a model, and opening the model's task on them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from uniter.data.corpus import Corpus
from uniter.data.dataset import MemoryData, MemoryStore, RequiredColumns
from uniter.data.examples import VECTOR_PREFIX
from uniter.data.packing import Sharding
from uniter.data.store import Regions
from uniter.data.tokens import TextEncoder
from uniter.data.vectors import VectorColumn
from uniter.errors import UniterError
from uniter.model.config import UniterConfig
from uniter.tasks.registry import find_task, task_name
from uniter.tasks.task import Task

if TYPE_CHECKING:
    from uniter.inference.regions import RegionFinder

Example = Mapping[str, Any]


def task_class(config: UniterConfig) -> type[Task]:
    return find_task(task_name(config))


def required_columns(config: UniterConfig, present: Collection[str]) -> RequiredColumns:
    """Return what the model reads of an example. An optional text counts if it is `present`."""
    task = task_class(config)
    absent = set(task.optional_texts) - set(present)
    texts = {name: count for name, count in task.required.texts.items() if name not in absent}
    required = replace(task.required, texts=texts, vectors=config.vector_names)
    return required if config.has_encoder else replace(required, texts={}, images=0)


def open_data(
    config: UniterConfig, table: pa.Table, encoder: TextEncoder | None, place: Callable[[int], str]
) -> MemoryData:
    """Check a table's texts and ready vectors against the model. Its images are still to come."""
    required = required_columns(config, table.column_names)
    data = MemoryData(table, required, encoder, place, task_class(config).keeps_masks)
    for vector in (config.fusion or {}).get("vectors", []):
        name, width = vector["name"], len(vector["mean"])
        if (actual := VectorColumn(data, name, data.all_rows).width) != width:
            raise UniterError(f"This model needs the vector {name!r} {width} wide, not {actual}.")
    return data


def open_task(config: UniterConfig, data: MemoryData, finder: "RegionFinder") -> Task:
    task, data.embedders = task_class(config), finder.text_embedders
    corpus = Corpus(data, data.all_rows, task.max_wordpieces(config))
    return task.from_config(config, corpus, Sharding(0, 1, 0))


def open_examples(
    config: UniterConfig,
    examples: Sequence[Example],
    encoder: TextEncoder | None,
    finder: "RegionFinder",
) -> Task:
    """Open the task on dicts of the arguments of `Predictor.__call__`, which keep their order."""
    if text := config.default_text:
        examples = [{**example, "text": example.get("text") or text} for example in examples]
    present = {key for example in examples for key, value in example.items() if value is not None}
    vectors = {name for example in examples for name in example.get("vectors") or ()}
    required = required_columns(config, present)
    keys = {*required.texts, *["image", "boxes"] * required.images}
    unused = present - keys - ({"vectors"} if required.vectors else set())
    if unused := unused or vectors - set(required.vectors):
        takes = ", ".join([*sorted(keys), *(f"the vector {name}" for name in required.vectors)])
        raise UniterError(f"This model has no use for {min(unused)}. It takes {takes}.")

    columns = {name: _text_column(examples, name, n) for name, n in required.texts.items()}
    columns |= {VECTOR_PREFIX + name: _vector_column(examples, name) for name in required.vectors}
    data = open_data(config, pa.table(columns), encoder, "example {}".format)
    if required.images:
        regions = _regions(examples, required, finder)
        data.set_images(MemoryStore(regions), np.arange(len(regions)).reshape(len(examples), -1))
    return open_task(config, data, finder)


def as_list(value: Any) -> list[Any]:
    """Return a list's or tuple's items, a single value as a list of one, and None as no items."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def is_unicode(text: str) -> bool:
    """Tell whether a string is free of the lone surrogates that no tokenizer takes."""
    return text == text.encode(errors="replace").decode()


def _regions(
    examples: Sequence[Example], required: RequiredColumns, finder: "RegionFinder"
) -> list[Regions]:
    """Return the regions of each example's images, end to end."""
    groups = [as_list(example.get("image")) for example in examples]
    images = [image for group in groups for image in group]
    count, per_store = required.images, required.store_per_image
    problem = "This model takes {0} image(s) at once, not {1}."
    if per_store and any(isinstance(image, Regions) for image in images):
        count, per_store = finder.store_count(len(groups[0])), False
        problem = "Give one photo, or its ready features from {0} store(s)."
    elif per_store:
        count, problem = 1, "This model takes one photo at once."

    boxes: list[Any] = []
    for example, group in zip(examples, groups, strict=True):
        if len(group) != count:
            raise UniterError(problem.format(count, len(group)))
        if (corners := example.get("boxes")) is None or count == 1:
            corners = [corners] * count
        elif len(corners) != count:
            raise UniterError(f"Give {count} lists of boxes: one for each image.")
        boxes.extend(corners)
    return finder.find(images, boxes, per_store)


def _text_column(examples: Sequence[Example], name: str, count: int) -> pa.Array:
    values = [example.get(name) for example in examples]
    for value in values:
        texts: list[Any] = [value] if count == 1 else as_list(value)
        if len(texts) != count or not all(isinstance(text, str) for text in texts):
            wanted = "a string" if count == 1 else f"a list of {count} strings"
            raise UniterError(f"This model needs {name}, as {wanted}.")
        if not all(map(is_unicode, texts)):
            raise UniterError(f"The {name} is not valid Unicode. Give it as UTF-8.")
    return pa.array(values)


def _vector_column(examples: Sequence[Example], name: str) -> pa.Array:
    problem = f"This model needs the vector {name!r}, as finite numbers [d] or [steps, d]."
    try:
        with np.errstate(over="ignore"):
            rows = [np.asarray(example["vectors"][name], np.float32) for example in examples]
    except (KeyError, TypeError, ValueError) as error:
        raise UniterError(problem) from error
    if not all(row.ndim in (1, 2) and np.isfinite(row).all() for row in rows):
        raise UniterError(problem)
    return pa.array([list(np.atleast_2d(row)) for row in rows], pa.list_(pa.list_(pa.float32())))
