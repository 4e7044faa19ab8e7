"""Reads tables with one label, several labels or a number in each row, and MM-IMDb's folder.

A row's inputs are an image and a text. In the formats for ready vectors, it has neither.
"""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from uniter.data.annotations import Flaws, read_object
from uniter.data.tables import Column, Row
from uniter.importers.format import (
    IMAGE,
    STRINGS,
    Example,
    Items,
    download_format,
    optional,
    table_format,
)

COLUMNS = [
    IMAGE,
    Column("text", ("caption", "sentence", "comment", "description", "title", "plot")),
    optional("id"),
]
NAMES = [optional("id"), optional("group")]
LABEL = optional("label", "class", "category", "target", "choice")
LABELS = optional("labels", "label", "classes", "categories", "tags", "genres", "choice")
VALUE = optional("value", "score", "rating", "target", "label")

# The genres that Arevalo et al. (2017) report on. MM-IMDb has a few rare ones more.
GENRES = frozenset(
    "Action Adventure Animation Biography Comedy Crime Documentary Drama Family Fantasy Film-Noir "
    "History Horror Music Musical Mystery Romance Sci-Fi Short Sport Thriller War Western".split()
)


def with_label(row: Row) -> Example:
    return _inputs(row) | {"label": row.single("label") if row.has("label") else None}


def with_labels(row: Row) -> Example:
    # An empty cell means that no label applies. Only a missing one leaves the row unlabelled.
    if "labels" not in row.values:
        return _inputs(row)
    labels = row.tags("labels")
    if len(set(labels)) < len(labels) and set(labels) <= {"0", "1"}:
        raise row.error(
            "the labels are a row of zeros and ones. List the names of those that apply."
        )
    return _inputs(row) | {"labels": list(dict.fromkeys(labels))}


def with_value(row: Row) -> Example:
    return _inputs(row) | {"value": row.number("value") if row.has("value") else None}


def _inputs(row: Row) -> Example:
    if "image" in row.values or "text" in row.values:
        return {"images": [row.single("image")], "text": row.text("text")}
    # What --holdout, --exclude and split files would take for the image's name.
    names = [row.text(name) for name in ("group", "id") if name in row.values]
    return {"images": names[:1] or [str(row.line)], "text": ""}


def read_mm_imdb(path: Path, flaws: Flaws) -> Items:
    """Read split.json, and each film's plots and genres from dataset/ID.json beside it."""
    path = path / "split.json" if path.is_dir() else path
    splits = read_object(path)
    for split in splits.values:
        for id_ in splits.texts(split):
            with flaws:
                film = read_object(path.parent / "dataset" / f"{id_}.json")
                genres = film.texts("genres")
                plot = film.checked_text("plot", max(film.texts("plot"), key=len, default=""))
                yield from (f"Films that lose the genre {g}" for g in genres if g not in GENRES)
                example = {"id": id_, "text": plot, "images": [f"{id_}.jpeg"], "split": split}
                yield example | {"labels": [genre for genre in genres if genre in GENRES]}


_KINDS = {
    "classification": (LABEL, with_label, {"label": pa.string()}),
    "multilabel": (LABELS, with_labels, {"labels": STRINGS}),
    "regression": (VALUE, with_value, {"value": pa.float64()}),
}
FORMATS = {
    name: table_format([*COLUMNS, label], example, **targets)
    for name, (label, example, targets) in _KINDS.items()
}
VECTOR_FORMATS = {
    f"vector-{name}": replace(table_format([*NAMES, label], example, **targets), needs_vectors=True)
    for name, (label, example, targets) in _KINDS.items()
}
MM_IMDB = download_format(read_mm_imdb, {"labels": STRINGS})
