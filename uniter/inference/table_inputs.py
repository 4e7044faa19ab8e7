"""Reading what a model needs from a user's table, and getting the regions of its images."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched, chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from uniter.data.dataset import MemoryData, listed
from uniter.data.examples import ROWS_PER_BATCH
from uniter.data.image_keys import index_in, match_keys
from uniter.data.store import FeatureStore, Manifest, StoreWriter
from uniter.data.store.union import StoreUnion
from uniter.data.tables import Column, Row, Table, TableSource, as_sources, open_table
from uniter.data.tokens import TextEncoder
from uniter.errors import UniterError
from uniter.extract import SuppliedBoxes
from uniter.extract.decode import decode_reduced
from uniter.extract.loop import map_ahead
from uniter.extract.sources import SourceFile, held_photos, open_images
from uniter.importers.entailment import NLVR2_COLUMNS
from uniter.importers.format import IMAGE_HEADINGS, STRINGS, Example, Format, read_rows
from uniter.importers.vectors import Headings, with_vectors
from uniter.inference.examples import open_data, open_task, required_columns, task_class
from uniter.inference.processor import UniterProcessor
from uniter.inference.regions import RegionFinder
from uniter.model.config import UniterConfig
from uniter.tasks.task import Task

ALIASES = {column.name: column.aliases for column in NLVR2_COLUMNS} | {
    "id": ("question_id", "qid", "caption_id", "annot_id", "identifier"),
    "image": (*IMAGE_HEADINGS, "img_fn", "Flickr30K_ID"),
    "text": (
        *("question", "caption", "captions", "sentence", "sentence2", "hypothesis", "statement"),
        *("expression", "phrase", "sent", "comment", "description", "title", "plot"),
    ),
}
IMAGE_COLUMNS = ("image", "left", "right")


@contextmanager
def open_rows(
    source: TableSource,
    config: UniterConfig,
    processor: UniterProcessor,
    scratch: Path | None = None,
    *,
    images: TableSource | Sequence[TableSource] = (),
    features: Path | str | Sequence[Path | str] = (),
    boxes: SuppliedBoxes | None = None,
    columns: Mapping[str, str] | None = None,
    vectors: Headings | None = None,
    encoding: str = "utf-8",
) -> Iterator[tuple[Task, MemoryData]]:
    """Check every row and photo, and open the model's task on them. See `predict_table`."""
    table = open_table(source, encoding)
    table.check_size()
    data = read_inputs(table, config, processor.encoder, columns or {}, vectors or {})
    with find_images(data, table, processor.finder, images, features, boxes, scratch):
        yield open_task(config, data, processor.finder), data


def read_inputs(
    source: Table,
    config: UniterConfig,
    encoder: TextEncoder | None,
    columns: Mapping[str, str],
    vectors: Headings,
) -> MemoryData:
    """Read and check every row. The result's column `line` holds each row's place in the file."""
    if unknown := sorted(vectors.keys() - config.vector_names):
        raise UniterError(f"This model has no vector {unknown[0]!r}: only {config.vector_names}.")
    reader = _RowReader(config)
    format = Format(reader.read, reader.types)
    if config.vector_names:
        headings = {name: vectors.get(name, [name]) for name in config.vector_names}
        format = with_vectors(format, headings, source)

    rows: Iterator[Any] = iter(format.read(source, {**columns, "split": ""}))
    if (first := next(rows, None)) is None:
        raise UniterError(f"{source} has no rows below its header. Add some.")
    schema = pa.schema({name: kind for name, kind in format.targets.items() if name in first})
    chunks = batched(chain([first], rows), ROWS_PER_BATCH)
    batches = [pa.RecordBatch.from_pylist(list(chunk), schema) for chunk in chunks]
    if reader.problems:
        raise UniterError(f"Some rows cannot be read.\n{listed(reader.problems)}")
    table = pa.Table.from_batches(batches).combine_chunks()

    def place(row: int) -> str:
        images = ", ".join(table[name][row].as_py() for name in reader.images)
        return f"{source}, {source.unit} {table['line'][row]}" + f" ({images})" * bool(images)

    return open_data(config, table, encoder, place)


class _RowReader:
    """A reader that notes what is wrong with a row and goes on, so that one message names many."""

    def __init__(self, config: UniterConfig) -> None:
        task = task_class(config)
        required = required_columns(config, task.optional_texts)
        is_pair = required.images == 2 and not required.store_per_image
        self.images = ["left", "right"] if is_pair else ["image"] * bool(required.images)
        self._texts = required.texts
        self._sides = () if task.has_fixed_outputs else ("width", "height")
        self._default = {"text": config.default_text} if config.default_text else {}
        self._optional = ("id", *task.optional_texts, *self._sides, *self._default)
        self._first_texts: set[str] = set()
        self.problems: list[str] = []
        self.types = dict.fromkeys(["id", *self.images], pa.string())
        self.types |= {name: STRINGS if n > 1 else pa.string() for name, n in self._texts.items()}
        self.types |= dict.fromkeys([*self._sides, "line"], pa.int64())

    def read(self, table: Table, mapping: Mapping[str, str]) -> Iterator[Example]:
        names = ("id", *self.images, *self._texts, *self._sides)
        columns = [Column(n, ALIASES.get(n, ()), required=n not in self._optional) for n in names]
        for row, identifier in read_rows(table, columns, mapping):
            try:
                examples = [
                    self._default | self._example(single) | identifier
                    for single in self._split(row)
                ]
            except UniterError as error:
                self.problems.append(str(error))
                examples = [{}]
            yield from examples

    def _split(self, row: Row) -> list[Row]:
        """Return a row for each text, if this one has a list of them, such as captions."""
        is_nested = self._texts.get("text") == 1 and row.has("text") and row.is_nested("text")
        texts = row.texts("text") if is_nested and row.is_list("text") else []
        return [row.replacing("text", text) for text in texts] or [row]

    def _example(self, row: Row) -> Example:
        texts = [name for name in self._texts if name not in self._optional or row.has(name)]
        self._first_texts = self._first_texts or set(texts)
        if uneven := self._first_texts ^ set(texts):
            raise row.error(f"only some rows have {min(uneven)}. Give it in all, or in none.")
        example: Example = {"line": row.line} | {name: row.single(name) for name in self.images}
        for name in texts:
            count = self._texts[name]
            example[name] = row.text(name) if count == 1 else row.texts(name)
            if count > 1 and len(example[name]) != count:
                raise row.error(f"give {count} {name}, as a JSON list or with | between them.")
        sides = (side for side in self._sides if side in row.values)
        return example | {side: row.integer(side, 1) if row.has(side) else None for side in sides}


@contextmanager
def find_images(
    data: MemoryData,
    table: Table | None,
    finder: RegionFinder,
    images: TableSource | Sequence[TableSource],
    features: Path | str | Sequence[Path | str],
    boxes: SuppliedBoxes | None,
    scratch: Path | None,
) -> Iterator[None]:
    """Give the rows their regions. Those that are detected lie in a temporary folder meanwhile.

    Args:
        scratch: where to make that folder, since the system's temporary one is often in memory.
    """
    sources, stores = as_sources(images), list(map(str, as_sources(features)))
    if stores and (sources or boxes):
        raise UniterError("A store has its images and boxes. Give --features alone.")
    if not data.required.images and (sources or stores or boxes):
        raise UniterError("This model reads ready vectors alone. Give it no images or features.")
    if scratch:
        scratch.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".predict-", dir=scratch) as folder:
        if stores:
            # A model of several stores, as in VCR, can embed from any one of them.
            copies = 1 if data.required.store_per_image else finder.store_count(len(stores))
            _use_stores(data, finder.open_stores(stores * copies)[: len(stores)])
        elif data.required.images:
            _use_photos(data, finder, sources, table, boxes, Path(folder))
        yield


def _use_stores(data: MemoryData, stores: Sequence[FeatureStore]) -> None:
    """Give the rows their regions from stores. In VCR, each has regions of the one image."""
    _set_images(data, stores, [_match(data, store.keys, str(store.folder)) for store in stores])


def _use_photos(
    data: MemoryData,
    finder: RegionFinder,
    sources: Sequence[Path | Table],
    table: Table | None,
    supplied: SuppliedBoxes | None,
    scratch: Path,
) -> None:
    """Detect the rows' regions into stores in `scratch`, so that memory does not grow with them."""
    with _open_photos(data, sources, table, scratch) as (files, numbers):
        used, numbers = np.unique(numbers, return_inverse=True)
        files = [files[number] for number in used.tolist()]
        keys = [file.key for file in files]
        rules = finder.rules(bool(supplied), data.required.store_per_image)
        if supplied:
            with_boxes = supplied.match(keys)
            lacking = np.array([key not in with_boxes for key in keys])[numbers].any(1)
            data.refuse(data.all_rows[lacking], f"have no boxes in {supplied.path}", "Add some.")
            supplied.check_sample(files)
        sizes = zip(keys, _checked_sizes(data, files, numbers), strict=True)
        boxes = [supplied.normalised(key, *size) for key, size in sizes] if supplied else []

        manifest = Manifest(detector={}, feature_size=finder.config.feature_size, num_classes=0)
        stores, rows = [], []
        for slot, rule in enumerate(rules):
            where = rule or (lambda number, *_: boxes[number])
            detected = finder.detect(range(len(files)), lambda number: files[number].read(), where)
            order = []
            with StoreWriter(scratch / str(slot), manifest) as writer:
                for n, regions in tqdm(detected, "Detecting", len(files), unit=" photos", delay=1):
                    writer.add(str(n), regions)
                    order.append(n)
            stores.append(FeatureStore(writer.folder))
            rows.append(np.argsort(order)[numbers])
    _set_images(data, stores, rows)


def _set_images(data: MemoryData, stores: Sequence[FeatureStore], rows: list[np.ndarray]) -> None:
    """Join the stores, whose `rows` are [examples, images of each]."""
    union = StoreUnion(stores)
    data.set_images(union, np.hstack(list(map(np.add, rows, union.starts))))


@contextmanager
def _open_photos(
    data: MemoryData, sources: Sequence[Path | Table], table: Table | None, scratch: Path
) -> Iterator[tuple[list[SourceFile], np.ndarray]]:
    """Yield files, and each example's numbers among them as [examples, images of each].

    Without `sources`, the table holds the photos, or has their paths from its folder.
    """
    if sources or table is None:
        with open_images(sources, scratch) as files:
            keys = pa.array([file.key for file in files])
            yield files, _match(data, keys, " or ".join(map(str, sources)))
        return
    with held_photos([table], scratch) as found:
        names, folder = _image_names(data), table.folder
        for name in names.unique().to_pylist():
            if name not in found and (folder / name).is_file():
                found[name] = SourceFile(name, folder, (folder / name).read_bytes)
        files, numbers = list(found.values()), index_in(names, pa.array(list(found), pa.string()))
        remedy = "Correct the paths, or name the photos' folder with --images."
        yield files, _by_example(data, numbers, f"have no image file from {folder}", remedy)


def _match(data: MemoryData, keys: pa.Array, source: str) -> np.ndarray:
    rows = match_keys(_image_names(data), keys)
    remedy = "Add the images, or correct or delete the rows."
    return _by_example(data, rows, f"have an image that {source} lacks", remedy)


def _image_names(data: MemoryData) -> pa.Array:
    """Return every example's first image, and then any second ones."""
    columns = [name for name in IMAGE_COLUMNS if name in data.columns]
    return pa.concat_arrays([data.table[name].combine_chunks() for name in columns])


def _by_example(data: MemoryData, matches: np.ndarray, problem: str, remedy: str) -> np.ndarray:
    """Arrange the matches of `_image_names` as [examples, images of each], and refuse any -1."""
    matches = matches.reshape(-1, len(data.all_rows)).T
    data.refuse(data.all_rows[(matches < 0).any(1)], problem, remedy)
    return matches


def _checked_sizes(
    data: MemoryData, files: Sequence[SourceFile], numbers: np.ndarray
) -> list[tuple[int, int]]:
    """Decode each photo, which shows a cut-off file and is quick beside the detector."""
    futures = map_ahead(lambda file: decode_reduced(file.read(), file.key).size, files)
    sizes, problems = [], []
    first_rows = np.unique(numbers, return_index=True)[1] // numbers.shape[1]
    progress = tqdm(futures, "Checking", len(files), unit=" photos", leave=False, delay=1)
    for row, (_, future) in zip(first_rows.tolist(), progress, strict=True):
        if error := future.exception():
            problems.append(f"{data.place(row)}: {error}")
        else:
            sizes.append(future.result())
    if problems:
        raise UniterError(f"Some photos cannot be read.\n{listed(problems)}")
    return sizes
