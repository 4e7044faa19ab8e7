"""Embeds a table's rows, a folder's photos or a file's lines, and writes the vectors as Parquet."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from uniter.data.dataset import MemoryData, RequiredColumns
from uniter.data.examples import ROWS_PER_BATCH
from uniter.data.store import FeatureStore, Regions
from uniter.data.tables import Row, Table, TableSource, as_sources, open_table
from uniter.errors import UniterError
from uniter.extract import SuppliedBoxes
from uniter.extract.sources import open_images
from uniter.files import atomic
from uniter.importers.captions import CAPTION
from uniter.importers.format import optional
from uniter.inference.embed import BATCH_SIZE, PairEmbedder
from uniter.inference.predictor import Predictor
from uniter.inference.table import check_output
from uniter.inference.table_inputs import ALIASES, find_images

COLUMNS = [optional(name, *ALIASES[name]) for name in ("id", "image", "text")]
BATCHES_PER_GROUP = 64  # of the file's rows, which are held in memory until they are written


def embed_table(
    predictor: Predictor,
    table: TableSource | None,
    out: Path | str,
    *,
    images: TableSource | Sequence[TableSource] = (),
    features: Path | str | None = None,
    boxes: SuppliedBoxes | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
) -> tuple[int, list[str]]:
    """Write each input's `line`, `id`, `image`, `text` and `embedding`, where it has them.

    Return how many there are, and which of `image` and `text` they have. The other arguments are
    those of `predict_table`.

    Args:
        table: has images, texts, or both. Without one, all of `images` or `features` are embedded.
    """
    embedder, finder, path = PairEmbedder(predictor), predictor.processor.finder, Path(out)
    sources, stores = as_sources(images), [features] if features else []
    table = None if table is None else open_table(table, encoding)
    check_output(path, [".parquet"], [table, boxes, *sources])
    if table is not None:
        rows = _read_rows(table, columns or {})
    elif stores:
        rows = pa.table({"image": FeatureStore(stores[0]).keys})
    else:
        with open_images(sources, path.parent) as files:
            rows = pa.table({"image": [file.key for file in files]})
    sides = [side for side in ("image", "text") if side in rows.column_names]
    if "image" not in sides and (sources or stores or boxes):
        raise UniterError(f"{table} has no image column. Name it with --column image=HEADING.")

    def place(row: int) -> str:
        image = rows["image"][row].as_py()
        return f"{table}, {table.unit} {rows['line'][row]} ({image})" if table else image

    data = MemoryData(rows, RequiredColumns(images=int("image" in sides)), None, place)
    with find_images(data, table, finder, sources, stores, boxes, path.parent):
        regions = _regions(data) if "image" in sides else ()
        texts = (text.as_py() for text in rows["text"]) if "text" in sides else ()
        batches, total = embedder.batches(regions, texts), -(-len(rows) // BATCH_SIZE)
        _write(path, rows, tqdm(batches, "Embedding", total, unit=" batches", delay=1))
    return len(rows), sides


def _read_rows(table: Table, columns: Mapping[str, str]) -> pa.Table:
    table.check_size()
    inputs = _inputs(table, columns)
    chunks = [pa.Table.from_pylist(list(chunk)) for chunk in batched(inputs, ROWS_PER_BATCH)]
    if not chunks:
        raise UniterError(f"{table} has no rows below its header. Add some.")
    return pa.concat_tables(chunks)


def _inputs(table: Table, columns: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Yield each row's input, or one for each text where it has a list of them."""
    names: list[str] = []
    for row in table.rows(COLUMNS, columns):
        if CAPTION.name in row.values:  # A file of lines has no headings, and calls its texts so.
            row = row.replacing("text", row[CAPTION.name])
        present = [column.name for column in COLUMNS if column.name in row.values]
        if not {"image", "text"} & set(names := names or present):
            raise row.error("there is no image or text. Name one with --column text=HEADING.")
        if present != names:
            uneven = min({*present} ^ {*names})
            raise row.error(f"only some rows have {uneven}. Give it in all, or in none.")
        cells = {"line": row.line} | {name: row.single(name) for name in names if name != "text"}
        if "text" not in names:
            yield cells
        elif texts := row.texts("text") if _has_texts(row) else [row.text("text")]:
            yield from (cells | {"text": text} for text in texts)
        else:
            raise row.error("the list of texts is empty. Correct it, or delete the row.")


def _has_texts(row: Row) -> bool:
    return row.is_nested("text") and row.is_list("text")


def _regions(data: MemoryData) -> Iterator[Regions]:
    for row in data.find_images(data.all_rows):
        yield Regions(*(data.store.views(n, row)[0] for n in ("features", "boxes", "confidences")))


def _write(path: Path, rows: pa.Table, batches: Iterable[np.ndarray]) -> None:
    groups = map(np.concatenate, batched(batches, BATCHES_PER_GROUP))
    first, start = next(groups), 0
    column = pa.field("embedding", pa.list_(pa.float32(), first.shape[1]))
    with atomic(path) as scratch, pq.ParquetWriter(scratch, rows.schema.append(column)) as writer:
        for vectors in chain([first], groups):
            values = pa.FixedSizeListArray.from_arrays(vectors.ravel(), type=column.type)
            writer.write_table(rows.slice(start, len(vectors)).append_column(column, values))
            start += len(vectors)
