"""Runs one import: reads the sources, applies the selection, and writes the example table."""

import json
import logging
import mmap
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from uniter.data.examples import canonical_split, examples_schema, to_batches, write_batches
from uniter.data.tables import Table, TableSource, as_sources, open_table
from uniter.errors import UniterError
from uniter.files import atomic
from uniter.importers.format import SPLITS, Example, Format, LeftOut, Note, split_in
from uniter.importers.registry import FORMATS
from uniter.importers.selection import Selection, Selector
from uniter.importers.vectors import Headings, with_vectors

logger = logging.getLogger(__name__)

# A task's examples have one of these, which is null where they are unlabelled.
LABEL_COLUMNS = ("answers", "label", "labels", "value", "answer_label", "box")


@dataclass
class Summary:
    """What an import wrote, left out and changed, as numbers of examples.

    Attributes:
        splits: written to each split.
        excluded, without_features: left out by `Selection.exclude` and `Selection.only_in`.
        unlabelled: written without a label, in each split that has any.
        notes: what the format changed, and how often.
        left_out: by the format, for each reason.
        boxes: the file of the images' true boxes, if the format has them.
        rows: the rows of tables that the examples came from. A list of captions is one row.
    """

    splits: dict[str, int] = field(default_factory=dict)
    excluded: int = 0
    without_features: int = 0
    unlabelled: Counter[str] = field(default_factory=Counter)
    notes: Counter[Note] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    boxes: Path | None = None
    rows: int = field(default=0, compare=False)

    @property
    def read(self) -> int:
        """Count all the examples that were written or left out."""
        left_out = self.excluded + self.without_features + self.left_out.total()
        return sum(self.splits.values()) + left_out

    def __str__(self) -> str:
        lines = []
        for split, size in sorted(self.splits.items(), key=lambda item: -item[1]):
            unlabelled = self.unlabelled.get(split)
            remark = f"  ({unlabelled:,} unlabelled)" if unlabelled else ""
            lines.append(f"  {split:<10}{size:>12,}{remark}")
        lines += [f"{note}: {times:,}" for note, times in self.notes.items()]
        if self.boxes:
            lines.append(f"Wrote the true boxes. Use `uniter extract IMAGES --boxes {self.boxes}`")
        reasons = {f"because {reason}": size for reason, size in self.left_out.items()}
        reasons["whose image is excluded"] = self.excluded
        reasons["whose image has no features"] = self.without_features
        lines += [f"Left out {size:,} examples {why}" for why, size in reasons.items() if size]
        source = f" in {self.rows:,} rows" if self.rows not in (0, self.read) else ""
        lines.append(
            f"Read {self.read:,} examples{source}: {sum(self.splits.values()):,} written, "
            f"{sum(reasons.values()):,} left out"
        )
        return "\n".join(lines)


def import_examples(
    format: str | Format,
    sources: TableSource | Sequence[TableSource],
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
        sources: files or folders. A table may be a DataFrame, a `datasets` object or Arrow's too.
        columns: maps our column names to a table's headings.
        vectors: for each ready vector's name, the headings of its columns.
        encoding: of tables and lists that have no byte order mark.
    """
    sources = as_sources(sources)
    paths = [source for source in sources if isinstance(source, Path)]
    out, selection = Path(out), selection or Selection()
    if isinstance(format, str):
        if format not in FORMATS:
            raise UniterError(f"There is no format {format!r}. Choose from {', '.join(FORMATS)}.")
        format = FORMATS[format]
    columns = columns or {}
    if vectors and not format.has_columns:
        raise UniterError("--vector needs one of the table formats.")
    if not sources:
        raise UniterError("Give at least one source file.")
    if len(paths) < len(sources) and not format.has_columns:
        raise UniterError("This format reads a download's files. Give paths, or a table format.")
    if vectors:
        format = with_vectors(format, vectors, open_table(sources[0], encoding))
    elif format.needs_vectors:
        raise UniterError("Name the columns that hold the inputs, with --vector NAME=HEADING.")
    if not format.has_columns and columns not in ({}, {"id": ""}):
        raise UniterError("This format has no columns to map. Leave out --column.")
    if selection.split is None and not selection.split_files:
        lists = dict.fromkeys(pair for path in paths for pair in format.split_files(path).items())
        selection = replace(selection, split_files=list(lists))
    selector = Selector(selection, encoding)

    summary, schema = Summary(), examples_schema(format.targets)
    true_boxes: dict[str, np.ndarray] = {}
    rows = _read_sources(format, sources, columns, encoding, summary, true_boxes)
    examples, excluded, featureless = selector.apply(_staged(to_batches(rows, schema), schema, out))
    summary.excluded, summary.without_features = int(excluded.sum()), int(featureless.sum())
    kept = ~(excluded | featureless)
    if not kept.any():
        raise UniterError(
            f"All the examples are left out: {excluded.sum():,} by --exclude and "
            f"{featureless.sum():,} by --only-in. Check that these belong to this data set."
        )
    batches = examples.append_column("kept", pa.array(kept)).to_batches()
    selected = (batch.filter(batch["kept"]).drop_columns("kept") for batch in batches)
    summary.splits = write_batches(out, selected, schema, overwrite)
    summary.unlabelled = _count_unlabelled(examples, kept)
    if true_boxes:
        summary.boxes = out / "boxes.jsonl"
        _write_boxes(summary.boxes, true_boxes)
    return summary


def _read_sources(
    format: Format,
    sources: list[Path | Table],
    columns: Mapping[str, str],
    encoding: str,
    summary: Summary,
    true_boxes: dict[str, np.ndarray],
) -> Iterator[Example]:
    """Yield every example with an id and a split, and fill in `summary` and `true_boxes`."""
    numbers, renumber = map(str, count()), columns.get("id") == ""
    for path, *others in [sources] if format.joins_sources else [[path] for path in sources]:
        folder = _split_folder(path) if isinstance(path, Path) else None
        example, prefix = None, None
        split = split_in(path.name) or (folder and split_in(folder.name)) or "train"
        source = format.open(path, encoding) if isinstance(path, Path) else path
        items = format.read(source, columns, *others)
        for item in tqdm(items, path.name, delay=2, disable=None, unit=" rows"):
            if isinstance(item, Note):
                summary.notes[item] += 1
            elif isinstance(item, LeftOut):
                summary.left_out[item.reason] += 1
            else:
                number = next(numbers)
                example = {"id": number, "split": split} | item
                if renumber:
                    example["id"] = number
                if prefix is None:
                    prefix = _image_prefix(folder, example) if isinstance(source, Table) else ""
                if prefix:
                    example["images"] = [prefix + name for name in example["images"]]
                if (boxes := example.pop("true_boxes", None)) is not None:
                    true_boxes[example["images"][0]] = np.array(boxes)
                yield example
        if example is None:
            why = "".join(f" Some are left out because {reason}." for reason in summary.left_out)
            raise UniterError(f"{path} holds no examples.{why} Check the file, or leave it out.")
        summary.rows += source.rows_read if isinstance(source, Table) else 0


def _split_folder(path: Path) -> Path | None:
    """Return the folder that names a file's split, such as test/ in test/metadata.jsonl.

    People keep projects in ~/dev and ~/test too. So those names need more: to be spelled out in a
    relative path, a Hugging Face `metadata` file, or another split's folder beside them. A folder
    further up counts only if the other split's holds the same file.
    """
    whole = Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow links)
    for folder in whole.parents:
        if (split := _split_of(folder)) is None:
            continue
        inner = whole.relative_to(folder)
        others = [
            other for other in folder.parent.glob("*/") if _split_of(other) not in (None, split)
        ]
        if any((other / inner).exists() for other in others):
            return folder
        if folder == whole.parent and (
            not folder.name.lower().startswith(("dev", "test"))
            or (path.parent.name == folder.name and not path.is_absolute())
            or path.name.lower().startswith("metadata.")
            or others
        ):
            return folder
    return None


def _split_of(folder: Path) -> str | None:
    split = canonical_split(folder.name.rstrip("0123456789_-"))
    return split if split in SPLITS else None


def _image_prefix(folder: Path | None, first: Example) -> str:
    """Return the split's folder if the images are in it: train/1.jpg is not test/1.jpg."""
    name = first["images"][0]
    is_inside = folder and not name.startswith(("/", "..")) and os.path.isfile(folder / name)  # noqa: PTH113 (a name may be too long for `is_file`)
    return f"{folder.name}/" if folder and is_inside else ""


def _staged(batches: Iterable[pa.RecordBatch], schema: pa.Schema, out: Path) -> pa.Table:
    """Return the batches as one table, mapped from disk.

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


def _count_unlabelled(examples: pa.Table, kept: np.ndarray) -> Counter[str]:
    """Count the kept examples that have no label, and warn of a split in which none has one."""
    name = next((name for name in LABEL_COLUMNS if name in examples.column_names), None)
    if name is None:
        return Counter()
    splits, labels = examples.select(["split", name]).filter(kept).columns
    unlabelled = Counter(splits.filter(labels.is_null()).to_pylist())
    labelled = pc.unique(splits.filter(labels.is_valid())).to_pylist()
    for split in ("train", "val"):
        if split in unlabelled and split not in labelled:
            message = "No %s example has a label. Name its column with --column, or give its file."
            logger.warning(message, split)
    return unlabelled


def _write_boxes(path: Path, true_boxes: dict[str, np.ndarray]) -> None:
    """Write each image's boxes [n, 4] as `uniter extract --boxes` reads them."""
    with atomic(path) as scratch, scratch.open("w") as file:
        for image, boxes in true_boxes.items():
            for x1, y1, x2, y2 in boxes.tolist():
                row = {"image": image, "x1": x1, "y1": y1, "x2": x2, "y2": y2}
                print(json.dumps(row), file=file)
