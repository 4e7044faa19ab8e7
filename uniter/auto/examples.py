"""Reads a user's table as the examples of one task, each with the key of its photo."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from uniter.auto.columns import (
    ROLES,
    Profile,
    chosen_roles,
    find_role,
    find_task,
    headings_of,
    only,
    profile_columns,
)
from uniter.data.examples import ExampleTable, canonical_split
from uniter.data.image_keys import match_keys
from uniter.data.tables import Table, TableSource, open_table
from uniter.errors import UniterError
from uniter.importers import FORMATS, Selection, Summary, import_examples
from uniter.importers.format import Example, Format, LeftOut, Note

logger = logging.getLogger(__name__)

MAX_ROWS = 1_000_000  # All are held in memory.
MIN_PHOTOS, MIN_HELD_OUT = 10, 2
MAX_MISSING = 0.1  # of the photos. More than this means a wrong folder.
HOLDOUTS = (0.1, 0.2, 0.3, 0.4, 0.5)
NO_TEXT = "a photo"  # A model needs some text, so this stands in where a table has none.

_FLICKR_LINE = re.compile(rb"[^\t]+#\d+\t")
_LAST_PART = re.compile(r"(?<=[^/])[-_ ][^-_ /]+(?=\.\w+$)")


class Kind(NamedTuple):
    """A task's description, its format, and that format's names for the text and the label."""

    title: str
    format: str
    text: str
    label: str = ""


KINDS = {
    "vqa": Kind("questions and answers", "vqa", "question", "answers"),
    "retrieval": Kind("captions", "captions", "caption"),
    "classification": Kind("one label", "classification", "text", "label"),
    "multilabel": Kind("several labels", "multilabel", "text", "labels"),
    "regression": Kind("a number", "regression", "text", "value"),
}


@dataclass(frozen=True)
class Examples:
    """A table's examples, in memory.

    Attributes:
        choice: tells the user which task and columns they are of.
        remarks: what the format has left out or changed.
    """

    source: Path | Table
    task: str
    format: Format
    choice: str
    rows: list[Example]
    remarks: list[LeftOut | Note]

    @property
    def photos(self) -> set[str]:
        return {row["images"][0] for row in self.rows}

    @property
    def has_text(self) -> bool:
        return any(row["text"] != NO_TEXT for row in self.rows)

    def write(self, out: Path, store: Path) -> Summary:
        """Import the examples whose photos are in `store`, holding some out if none is in val."""
        format = replace(self.format, read=lambda *_: [*self.rows, *self.remarks])
        lists = self.format.split_files(self.source) if isinstance(self.source, Path) else {}
        splits = {*lists, *(row["split"] for row in self.rows)}
        # A hash of its name decides each photo's side, so a tenth of a few photos may be none.
        for holdout in [0.0] if "val" in map(canonical_split, splits) else HOLDOUTS:
            selection = Selection(holdout=holdout, only_in=store)
            summary = import_examples(
                format, self.source, out, selection, columns={"id": ""}, overwrite=True
            )
            if "val" in (table := ExampleTable(out)).splits:
                held_out = table.column("images", table.rows("val")).flatten().unique()
                if len(held_out) >= MIN_HELD_OUT:
                    break
        return summary


def read_examples(
    table: TableSource, keys: list[str], task: str | None, columns: Mapping[str, str], encoding: str
) -> Examples:
    """Read and check every row. `keys` are those of all the photos that there are."""
    if task not in (None, *KINDS):
        raise UniterError(f"There is no task {task!r} to fit. Choose from {', '.join(KINDS)}.")
    table = open_table(table, encoding)
    mapping: dict[str, str]
    if table.path and task in (None, "retrieval") and _is_flickr(table.path):
        task, format, mapping, choice = "retrieval", FORMATS["flickr"], {}, "a Flickr token file"
        source, text = format.open(table.path, encoding), {}
    else:
        task, mapping, choice = _choose_columns(table, keys, task, columns)
        format, source = FORMATS[KINDS[task].format], table
        text = {} if KINDS[task].text in mapping else {"text": NO_TEXT}
        mapping = {KINDS[task].text: mapping["image"], "id": ""} | mapping
    items = list(format.read(source, mapping))
    # Without a split of its own, a row would take one from the file's name.
    rows = [{"split": "train"} | item | text for item in items if isinstance(item, dict)]
    remarks = [item for item in items if not isinstance(item, dict)]

    photos = find_photos((names := {row["images"][0] for row in rows}), keys)
    if missing := sorted(names - photos.keys()):
        problem = f"{len(missing):,} of the {len(names):,} photos that {table} names are missing"
        if len(missing) > MAX_MISSING * len(names):
            raise UniterError(f"{problem}: {missing[:5]}. Check --images, or delete their rows.")
        logger.warning("%s, and their rows are left out: %s", problem, missing[:5])
    found: list[Example] = [
        row | {"images": [photos[n]]} for row in rows if (n := row["images"][0]) in photos
    ]
    remarks += [LeftOut("their photo is missing")] * (len(rows) - len(found))
    trained = {row["images"][0] for row in found if canonical_split(row["split"]) == "train"}
    if len(trained) < MIN_PHOTOS:
        raise UniterError(
            f"{table} has {len(trained)} photos to train on, and needs {MIN_PHOTOS}. Add rows; or "
            "if it has a column of splits, write train in more of them, or pass --column split=."
        )
    choice = f"The task is {task} ({KINDS[task].title}), from {choice}."
    return Examples(table.path or table, task, format, choice, found, remarks)


def _is_flickr(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_FLICKR_LINE.match(file.readline(1000)))


def find_photos(names: Iterable[str], keys: list[str]) -> dict[str, str]:
    """Return the key of each name that has a photo.

    If none has, the files' names may have gained a last part: 12.jpg is then 12_a3f.jpg, unless
    there is a 12_b07.jpg too.
    """
    distinct = sorted(names)

    def match(spellings: dict[str, str]) -> dict[str, str]:
        rows = match_keys(pa.array(distinct, pa.string()), pa.array([*spellings], pa.string()))
        targets = list(spellings.values())
        return {name: targets[row] for name, row in zip(distinct, rows, strict=True) if row >= 0}

    if photos := match({key: key for key in keys}):
        return photos
    counts = Counter(stems := [_LAST_PART.sub("", key) for key in keys])
    return match({stem: key for stem, key in zip(stems, keys, strict=True) if counts[stem] == 1})


def _choose_columns(
    table: Table, keys: list[str], task: str | None, columns: Mapping[str, str]
) -> tuple[str, dict[str, str], str]:
    """Return the task, its format's heading for each column, and the same in words."""
    profiles = profile_columns(table, columns)
    roles = chosen_roles(profiles, columns) | ({"label": None} if task == "retrieval" else {})

    def unused() -> list[Profile]:
        names = {profile.name for profile in roles.values() if profile}
        return [p for p in profiles if p not in roles.values() and p.name not in names]

    image = roles["image"] = roles.get("image") or _photo_column(table, unused(), keys)
    for role in ("split", "text", "label"):
        if role not in roles:
            roles[role] = find_role(role, unused())
    text, label, split = roles["text"], roles["label"], roles["split"]
    kind = KINDS[task := task or find_task(text, label)]
    is_lacking = {"label": kind.label and not label, "text": kind.text != "text" and not text}
    for role in filter(is_lacking.get, is_lacking):
        other = "" if text or label else " or --column label=HEADING"
        raise UniterError(
            f"{table} has no clear {role} for {kind.title} among {headings_of(profiles)}. "
            f"Name it with --column {role}=HEADING{other}, or choose another --task."
        )

    used = {"image": image, kind.text: text, kind.label: label, "split": split}
    mapping = {name: profile.heading for name, profile in used.items() if profile}
    choice = ", ".join(f"{name}={heading!r}" for name, heading in mapping.items())
    choice += f". It does not use {headings_of(unused())}" if unused() else ""
    # The sheets of a workbook can be its splits, under no heading.
    if mapping.setdefault("split", "") == "split":
        del mapping["split"]
    return task, mapping, f"the columns {choice}"


def _photo_column(table: Table, profiles: list[Profile], keys: list[str]) -> Profile:
    """Return the column that names the most photos. One with a usual heading goes first."""
    found, ranks, errors = {}, {}, []
    for profile in profiles:
        try:
            photos = found[profile] = find_photos(profile.values, keys)
        except UniterError as error:
            errors.append(error)
            continue
        is_usual = profile.name in ROLES["image"]
        if len(photos) > (0 if is_usual else len(profile.values) / 2):
            # Where files are numbered, any column of numbers seems to name them.
            ranks[profile] = is_usual, not profile.has_numbers, len(set(photos.values()))
    best = [profile for profile, rank in ranks.items() if rank == max(ranks.values())]
    # Columns that name the same photo in each row, such as its id and its path, are as good as one.
    distinct = {tuple(found[p].get(cell[0]) for cell in p.cells): p for p in reversed(best)}
    if not (column := only("image", list(distinct.values()))):
        raise next(iter(errors), None) or UniterError(
            f"None of the columns {headings_of(profiles)} of {table} names photos such as "
            f"{keys[0]!r}. Check --images, or name the column with --column image=HEADING."
        )
    if column.name not in ROLES["image"] and find_photos([column.heading], keys):
        raise UniterError(f"{table} starts with a row. Put a line of headings above it.")
    return column
