"""Predicting every row of a table, and writing the answers as JSON Lines or as CSV for people."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm import tqdm

from uniter.data.examples import ROWS_PER_BATCH
from uniter.data.tables import Table, open_table
from uniter.errors import UniterError
from uniter.extract import SuppliedBoxes
from uniter.importers.vectors import Headings
from uniter.inference.examples import open_task
from uniter.inference.predictor import TOP, Predictor, check_top
from uniter.inference.table_inputs import IMAGE_COLUMNS, read_inputs, use_photos, use_stores
from uniter.tasks.finetuning.predictions import write_json_lines, write_spreadsheet

OUTPUT_COLUMNS = ("line", "id", *IMAGE_COLUMNS, "text")


def predict_table(
    predictor: Predictor,
    table: Table | Path | str,
    out: Path | str | None = None,
    *,
    images: Sequence[Path | str] = (),
    features: Sequence[Path | str] = (),
    boxes: SuppliedBoxes | None = None,
    columns: Mapping[str, str] | None = None,
    vectors: Headings | None = None,
    top: int | None = None,
    encoding: str = "utf-8",
) -> int:
    """Check every row and photo, then predict them all, and return the number of inputs.

    Args:
        out: a .jsonl or .csv file. Without one, JSON Lines are printed.
        images: folders, zips or tar shards. Without them or `features`, the table's image names
            are paths from its folder.
        features: stores, instead of photos.
        columns, vectors: the table's headings, as for `import_examples`.
        top: by default, 5 answers for each row in JSON Lines, and 1 in CSV.
        encoding: of a text table that has no byte order mark.
    """
    table, path = open_table(table, encoding), Path(out) if out else None
    table.check_size()
    if path:
        _check_output(path, [file.path for file in (table, boxes) if file and file.path])
    is_csv = path and path.suffix.lower() == ".csv"
    if top is None:
        top = 1 if is_csv else TOP
    check_top(top)
    if features and (images or boxes):
        raise UniterError("A store has its images and boxes. Give --features alone.")
    config, processor = predictor.model.config, predictor.processor
    data = read_inputs(table, config, processor.encoder, columns or {}, vectors or {})
    if not data.required.images and (images or features or boxes):
        raise UniterError("This model reads ready vectors alone. Give it no images or features.")

    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output, because the system's temporary folder is often in memory.
    with TemporaryDirectory(prefix=".predict-", dir=path and path.parent) as scratch:
        if features:
            use_stores(data, processor.finder.open_stores(features))
        elif data.required.images:
            folder = table.path.parent if table.path else Path()
            use_photos(data, processor.finder, images, folder, boxes, Path(scratch))
        predictions = predictor.predictions(open_task(config, data, processor.finder), top)
        progress = tqdm(predictions, "Predicting", len(data.all_rows), unit=" rows", delay=1)
        shown = data.table.select([name for name in OUTPUT_COLUMNS if name in data.columns])
        inputs = (row for batch in shown.to_batches(ROWS_PER_BATCH) for row in batch.to_pylist())
        rows = (row | {"predictions": best} for row, best in zip(inputs, progress, strict=True))
        if path is None:
            sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
        elif is_csv:
            write_spreadsheet(path, _cells(rows, Path(scratch, "rows.jsonl")))
        else:
            write_json_lines(path, rows)
    return len(data.all_rows)


def _check_output(out: Path, inputs: list[Path]) -> None:
    if out.suffix.lower() not in (".jsonl", ".csv") or out.is_dir():
        raise UniterError(f"Cannot write {out}. Name a file that ends in .jsonl or .csv.")
    if out.exists() and any(map(out.samefile, inputs)):
        raise UniterError(f"Writing {out} would replace the input. Name another file.")


def _cells(rows: Iterable[dict[str, Any]], spool: Path) -> Iterator[list[Any]]:
    """Yield a line for each answer. The header needs the keys of all, so they wait in a file."""
    header: dict[str, Any] = {}
    with spool.open("w+") as file:
        for row in rows:
            for answer in row.pop("predictions") or [{}]:
                header |= (line := row | answer)
                file.write(json.dumps(line) + "\n")
        yield list(header)
        file.seek(0)
        for line in map(json.loads, file):
            cells = (line.get(key, "") for key in header)
            yield [json.dumps(cell) if isinstance(cell, list) else cell for cell in cells]
