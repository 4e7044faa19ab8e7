"""One import: read the sources, apply the selection, write the example table."""

import mmap
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from uniter.data.examples import examples_schema, to_batches, write_batches
from uniter.data.tables import open_table
from uniter.errors import UniterError
from uniter.importers.format import Format
from uniter.importers.labels import review_labels
from uniter.importers.registry import FORMATS
from uniter.importers.selection import Selection, Selector
from uniter.importers.sources import Sources
from uniter.importers.summary import Summary
from uniter.importers.vectors import Headings, with_vectors


def import_examples(
    format: str | Format,
    sources: Path | str | Sequence[Path | str],
    out: Path | str,
    selection: Selection | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    vectors: Headings | None = None,
    overwrite: bool = False,
    encoding: str = "utf-8",
) -> Summary:
    """Write the example table in `out`.

    Args:
        columns: maps our column names to a table's headings.
        vectors: for each ready vector's name, the headings of its columns.
        encoding: of tables and lists that have no byte order mark.
    """
    paths = [Path(sources)] if isinstance(sources, Path | str) else list(map(Path, sources))
    out, selection = Path(out), selection or Selection()
    if isinstance(format, str):
        if format not in FORMATS:
            raise UniterError(f"There is no format {format!r}. Choose from {', '.join(FORMATS)}.")
        format = FORMATS[format]
    if vectors and not format.has_columns:
        raise UniterError("--vector needs one of the table formats.")
    if vectors and paths:
        format = with_vectors(format, vectors, open_table(paths[0], encoding))
    elif format.needs_vectors:
        raise UniterError("Name the columns that hold the inputs, with --vector NAME=HEADING.")
    rows = Sources(format, paths, columns or {}, encoding)
    if selection.split is None and not selection.split_files:
        lists = dict.fromkeys(pair for path in paths for pair in format.split_files(path).items())
        selection = replace(selection, split_files=list(lists))
    selector = Selector(selection, encoding)

    schema = examples_schema(format.targets)
    examples = _staged(to_batches(rows, schema), schema, out)
    splits = selector.splits(examples)
    examples = examples.set_column(schema.names.index("split"), schema.field("split"), splits)
    excluded, featureless = selector.left_out(examples)
    kept = ~(excluded | featureless)
    if not kept.any():
        raise UniterError(
            f"All the examples are left out: {excluded.sum():,} by --exclude and "
            f"{featureless.sum():,} by --only-in. Check that these belong to this data set."
        )
    batches = examples.append_column("kept", pa.array(kept)).to_batches()
    selected = (batch.filter(batch["kept"]).drop_columns("kept") for batch in batches)
    counts = write_batches(out, selected, schema, overwrite)
    boxes = rows.write_boxes(out / "boxes.jsonl")
    return Summary(
        counts,
        excluded=int(excluded.sum()),
        without_features=int(featureless.sum()),
        unlabelled=review_labels(examples, kept),
        notes=dict(rows.notes),
        boxes=boxes,
        left_out=dict(rows.left_out),
        read=len(examples) + rows.left_out.total(),
        rows=rows.table_rows,
    )


def _staged(batches: Iterable[pa.RecordBatch], schema: pa.Schema, out: Path) -> pa.Table:
    """The batches as one table, mapped from disk.

    Selecting needs all image names at once, to tell whether one is ambiguous. The file is in
    `out` because the system's temporary folder is often in memory.
    """
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=out) as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()
