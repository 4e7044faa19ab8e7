"""Reading from a user's table what a model's task needs."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from uniter.data.dataset import RequiredColumns
from uniter.data.examples import ROWS_PER_BATCH
from uniter.data.memory import MemoryData, listed
from uniter.data.tables import Column, Row, Table
from uniter.data.tokens import TextEncoder
from uniter.errors import UniterError
from uniter.importers.entailment import NLVR2_COLUMNS
from uniter.importers.format import IMAGE_HEADINGS, Example, Format, optional, read_rows
from uniter.importers.vectors import Headings, with_vectors
from uniter.inference.examples import open_data, required_columns, task_class
from uniter.model.config import UniterConfig

TEXT_HEADINGS = (
    *("question", "caption", "captions", "sentence", "sentence2", "hypothesis", "statement"),
    *("expression", "phrase", "sent", "comment", "description", "title", "plot"),
)
ALIASES = {column.name: column.aliases for column in NLVR2_COLUMNS} | {
    "id": ("question_id", "qid", "caption_id", "annot_id", "identifier"),
    "image": (*IMAGE_HEADINGS, "img_fn", "Flickr30K_ID"),
    "text": TEXT_HEADINGS,
}
SIDES = ("width", "height")
STRINGS = pa.list_(pa.string())


def read_given(
    source: Table,
    config: UniterConfig,
    encoder: TextEncoder | None,
    columns: Mapping[str, str],
    vectors: Headings,
) -> MemoryData:
    """Its column `line` is each row's place in the file, and `images` holds their names."""
    kind = task_class(config)
    reader = _RowReader(required_columns(config, set(kind.optional_texts)), kind.optional_texts)
    wanted = [*reader.columns, *map(optional, () if kind.has_fixed_outputs else SIDES)]

    def read(table: Table, mapping: Mapping[str, str]) -> Iterator[Example]:
        for row, names in read_rows(table, wanted, mapping):
            yield from (inputs | names for inputs in reader.read(row))

    format = Format(read)
    if unknown := sorted(vectors.keys() - config.vector_names):
        raise UniterError(f"This model has no vector {unknown[0]!r}: only {config.vector_names}.")
    if config.vector_names:
        headings = {name: vectors.get(name, [name]) for name in config.vector_names}
        format = with_vectors(format, headings, source)

    rows: Iterator[Any] = iter(format.read(source, {**columns, "split": ""}))
    if (first := next(rows, None)) is None:
        raise UniterError(f"{source} has no rows below its header. Add some.")
    types = {**reader.types, **format.targets}
    schema = pa.schema({name: types[name] for name in types if name in first})
    rows, batches = chain([first], rows), []
    while chunk := list(islice(rows, ROWS_PER_BATCH)):
        batches.append(pa.RecordBatch.from_pylist(chunk, schema))
    if reader.problems:
        raise UniterError(f"Some rows cannot be read.\n{listed(reader.problems)}")

    table = pa.Table.from_batches(batches).combine_chunks()

    def place(row: int) -> str:
        images = f" ({', '.join(table['images'][row].as_py())})" if "images" in schema.names else ""
        return f"{source}, {source.unit} {table['line'][row]}{images}"

    return open_data(config, table, encoder, place)


class _RowReader:
    """Notes what is wrong with a row and goes on, so that one message can name many."""

    def __init__(self, required: RequiredColumns, optional_texts: tuple[str, ...]) -> None:
        is_pair = required.images == 2 and not required.store_per_image
        self._images = ["left", "right"] if is_pair else ["image"] * bool(required.images)
        self._texts, self._optional = required.texts, optional_texts
        self._present: list[str] | None = None
        self.problems: list[str] = []
        self.columns = [
            Column(name, ALIASES.get(name, ()), required=name not in ("id", *optional_texts))
            for name in ("id", *self._images, *required.texts)
        ]
        self.types = {"line": pa.int64(), "id": pa.string(), "images": STRINGS}
        self.types |= {
            n: pa.string() if count == 1 else STRINGS for n, count in required.texts.items()
        }
        self.types |= dict.fromkeys(SIDES, pa.int64())

    def read(self, row: Row) -> list[Example]:
        """The row's input, or one for each text if it has a list of them, such as captions."""
        try:
            rows = [row]
            if self._texts.get("text") == 1 and row.has("text") and row.is_nested("text"):
                texts = row.texts("text") if row.is_list("text") else []
                rows = [row.replacing("text", text) for text in texts] or rows
            return [{"line": row.line} | self._cells(row) for row in rows]
        except UniterError as error:
            self.problems.append(str(error))
            return [{}]

    def _cells(self, row: Row) -> dict[str, Any]:
        present = [name for name in self._texts if name not in self._optional or row.has(name)]
        self._present = self._present or present
        if uneven := set(present) ^ set(self._present):
            raise row.error(f"only some rows have {min(uneven)}. Give it in all, or in none.")
        cells: dict[str, Any] = (
            {"images": list(map(row.single, self._images))} if self._images else {}
        )
        for name in present:
            count = self._texts[name]
            cells[name] = row.text(name) if count == 1 else row.texts(name)
            if count > 1 and len(cells[name]) != count:
                raise row.error(f"give {count} {name}, as a JSON list or with | between them.")
        sides = (side for side in SIDES if side in row.values)
        return cells | {side: row.integer(side, 1) if row.has(side) else None for side in sides}
