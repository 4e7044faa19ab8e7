"""Predicting every row of a table, and writing the answers as JSON Lines or as CSV for people."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from tqdm import tqdm

from uniter.data.examples import ROWS_PER_BATCH
from uniter.data.tables import TableSource, open_table
from uniter.errors import UniterError
from uniter.extract import SuppliedBoxes
from uniter.importers.vectors import Headings
from uniter.inference.predictor import TOP, Predictor, check_top
from uniter.inference.table_inputs import IMAGE_COLUMNS, open_rows
from uniter.tasks.finetuning.predictions import write_json_lines, write_spreadsheet

OUTPUT_COLUMNS = ("line", "id", *IMAGE_COLUMNS, "text")


def predict_table(
    predictor: Predictor,
    table: TableSource,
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
        table: a file, a DataFrame, a `datasets` object or an Arrow table.
        out: a .jsonl or .csv file. Without one, JSON Lines are printed.
        images: folders, zips or tar shards. Without them or `features`, the table holds its
            photos, or has their paths from its folder.
        features: stores, instead of photos.
        columns, vectors: the table's headings, as for `import_examples`.
        top: by default, 5 answers for each row in JSON Lines, and 1 in CSV.
        encoding: of a text table that has no byte order mark.
    """
    table, path = open_table(table, encoding), Path(out) if out else None
    if path:
        check_output(path, [".jsonl", ".csv"], [table, boxes])
    is_csv = path and path.suffix.lower() == ".csv"
    if top is None:
        top = 1 if is_csv else TOP
    check_top(top)
    options: dict[str, Any] = {"images": images, "features": features, "boxes": boxes}
    options |= {"columns": columns, "vectors": vectors, "scratch": path and path.parent}
    with open_rows(table, predictor.model.config, predictor.processor, **options) as (task, data):
        predictions = predictor.predictions(task, top)
        progress = tqdm(predictions, "Predicting", len(data.all_rows), unit=" rows", delay=1)
        shown = data.table.select([name for name in OUTPUT_COLUMNS if name in data.columns])
        inputs = (row for batch in shown.to_batches(ROWS_PER_BATCH) for row in batch.to_pylist())
        rows = (row | {"predictions": best} for row, best in zip(inputs, progress, strict=True))
        if path is None:
            sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
        elif is_csv:
            write_spreadsheet(path, _cells(rows, path.parent))
        else:
            write_json_lines(path, rows)
    return len(data.all_rows)


def check_output(out: Path, suffixes: Sequence[str], inputs: Iterable[Any]) -> None:
    """Refuse a file of another type, or that of any of the paths, tables or boxes in `inputs`."""
    paths = filter(None, (getattr(source, "path", source) for source in inputs))
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise UniterError(f"Cannot write {out}. Name a file that ends in {' or '.join(suffixes)}.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in paths):
        raise UniterError(f"Writing {out} would replace the input. Name another file.")


def _cells(rows: Iterable[dict[str, Any]], folder: Path) -> Iterator[list[Any]]:
    """Yield a line for each answer. The header needs the keys of all, so they wait in a file."""
    header: dict[str, Any] = {}
    with TemporaryFile("w+", dir=folder) as file:
        for row in rows:
            for answer in row.pop("predictions") or [{}]:
                header |= (line := row | answer)
                file.write(json.dumps(line) + "\n")
        yield list(header)
        file.seek(0)
        for line in map(json.loads, file):
            cells = (line.get(key, "") for key in header)
            yield [json.dumps(cell) if isinstance(cell, list) else cell for cell in cells]
