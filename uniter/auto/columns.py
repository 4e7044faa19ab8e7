"""Works out from headings and values what a table's columns are for, and so what the task is."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from uniter.data.examples import canonical_split
from uniter.data.tables import Column, Row, Table
from uniter.data.tables.notation import is_number, split_list
from uniter.errors import UniterError
from uniter.importers.format import IMAGE_HEADINGS, SPLITS, optional

SAMPLE_ROWS = 5000
MAX_CLASS_NUMBERS = 20  # More different whole numbers than this are amounts.

# Headings, as `_plain` writes them.
ANSWERS = {"answer", "answers", "directanswers"}
CLASSES = {"label", "goldlabel", "class", "category", "choice"}
LISTS = {"labels", "classes", "categories", "tags", "genres"}
VALUES = {"value", "score", "rating"}
TEXTS = {"text", "question", "caption", "captions", "hypothesis", "sentence", "statement"}
TEXTS |= {"sentence2", "comment", "description", "title", "plot"}
ROLES = {
    "image": {"image", *(heading.replace("_", "") for heading in IMAGE_HEADINGS)},
    "text": TEXTS,
    "label": ANSWERS | CLASSES | LISTS | VALUES | {"target"},
    "split": {"split"},
}
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|idx|index)|[\W_]number|^unnamed.*|^\W*)$|[a-z]I[dD]$")
# Thai, Japanese and Chinese have no spaces, and about two characters to a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|\S+")


@dataclass(frozen=True, eq=False)
class Profile:
    """A sample of one column.

    Attributes:
        name: its heading in plain form, or what the user has called it.
        cells: those that are not empty, each as a list of its texts.
    """

    heading: str
    name: str
    cells: list[list[str]]

    @cached_property
    def values(self) -> set[str]:
        return {text for cell in self.cells for text in cell}

    @cached_property
    def has_numbers(self) -> bool:
        return all(len(cell) == 1 and is_number(cell[0]) for cell in self.cells)

    @cached_property
    def has_questions(self) -> bool:
        asked = fmean(cell[0].endswith(("?", "\uff1f", "\u061f")) for cell in self.cells)
        return self.name == "question" or asked > 0.5

    @cached_property
    def has_lists(self) -> bool:
        """Tell "a, b" from "Paris, France": the items of lists come again in other company."""
        lists = {tuple(item.strip() for t in cell for item in split_list(t)) for cell in self.cells}
        is_marked = any(len(cell) > 1 or "|" in cell[0] for cell in self.cells)
        recurs = len(set().union(*lists)) < len(lists)
        is_plural = self.name in LISTS and any(len(items) > 1 for items in lists)
        return is_marked or is_plural or (recurs and not self.has_numbers)

    @cached_property
    def has_sentences(self) -> bool:
        """Look at the parts between commas, as a list of labels is long and varied too."""
        parts = [[part.strip() for part in split_list(text)] or [""] for text in self.values]
        is_varied = len(set().union(*parts)) >= min(len(self.cells) / 4, 50)
        is_long = fmean(len(_WORD.findall(max(text, key=len))) for text in parts) >= 3
        return self.has_questions or (is_varied and is_long)

    @cached_property
    def may_be_label(self) -> bool:
        """Rule out constants, and what only tells rows apart, such as addresses or row numbers."""
        counting = [{str(first + n) for n in range(len(self.cells))} for first in (0, 1)]
        is_unique = len(self.values) == len(self.cells) and not (self.has_numbers or self.has_lists)
        is_identifier = is_unique or self.values in counting or _IDENTIFIER.search(self.heading)
        return len(self.values) > 1 and not is_identifier


def profile_columns(table: Table, columns: Mapping[str, str]) -> list[Profile]:
    """Sample each column that is not empty. `columns` has the user's names for some headings."""
    every = [optional("split"), Column("*")]
    try:  # A known heading for the photos shows which line or sheet holds the header.
        rows = list(table.rows([Column("<image>", IMAGE_HEADINGS), *every]))
    except UniterError:
        rows = list(table.rows(every))
    if not rows:
        raise UniterError(f"{table} has no rows below its header. Add some.")
    headings = list({heading: 0 for row in rows for heading in row.values if heading != "<image>"})
    names = {_plain(heading): _plain(name) for name, heading in columns.items() if heading}
    if absent := sorted(names.keys() - set(map(_plain, headings))):
        raise UniterError(f"{table} has no column {absent[0]!r}. Choose from {headings[:20]}.")
    sample, profiles = rows[:: len(rows) // SAMPLE_ROWS + 1], []
    for heading in headings:
        if cells := list(filter(None, (_texts(row, heading) for row in sample))):
            profiles.append(Profile(heading, names.get(_plain(heading), _plain(heading)), cells))
    return profiles


def chosen_roles(profiles: list[Profile], columns: Mapping[str, str]) -> dict[str, Profile | None]:
    """Return the column that the user has named for each role, or None where they want none."""
    roles = {}
    for name, heading in columns.items():
        role = next((role for role, names in ROLES.items() if _plain(name) in names), None)
        if role is None:
            raise UniterError(f"There is no column {name!r} to map. Choose from {[*ROLES]}.")
        matches = (p for p in profiles if heading and _plain(p.heading) == _plain(heading))
        roles[role] = next(matches, None)
        if heading and not roles[role]:
            raise UniterError(f"The column {heading!r} is empty. Name another for the {name}.")
    return roles


def find_role(role: str, profiles: list[Profile]) -> Profile | None:
    """Return the column for "split", "text" or "label": by its heading, or else by its values."""
    named = [profile for profile in profiles if profile.name in ROLES[role]]
    if role == "split":
        spelled = (p for p in profiles if set(map(canonical_split, p.values)) <= SPLITS)
        return next(iter(named), None) or next(spelled, None)
    if role == "text":
        if named:
            return max(named, key=lambda p: (p.has_questions, fmean(map(len, p.values))))
        unknown = [p for p in profiles if p.name not in ROLES["label"] and p.has_sentences]
        return only(role, [p for p in unknown if p.has_questions] or unknown)
    usual = [profile for profile in named if profile.name in {*ANSWERS, "label", "labels", "value"}]
    unknown = [p for p in profiles if p.name not in TEXTS and p.may_be_label]
    return only(role, usual or named or unknown)


def only(role: str, candidates: Sequence[Profile]) -> Profile | None:
    """Return the one candidate for a role, if there is any, and ask the user among several."""
    if len(candidates) > 1:
        captions = " For a table of captions, pass --task retrieval." * (role == "label")
        raise UniterError(
            f"Any of the columns {headings_of(candidates)} could be the {role}. Choose one with "
            f"--column {role}=HEADING.{captions}"
        )
    return next(iter(candidates), None)


def find_task(text: Profile | None, label: Profile | None) -> str:
    """Return the name of the task that learns `label` from a photo and `text`."""
    if label is None:
        return "vqa" if text and text.has_questions else "retrieval"
    if text and (
        label.name in ANSWERS or (text.has_questions and label.name not in VALUES | LISTS)
    ):
        return "vqa"
    if label.has_lists:
        return "multilabel"
    if not label.has_numbers or len(label.values) <= 2:
        return "classification"
    if label.name in VALUES or not all(re.fullmatch(r"-?\d+(\.0)?", v) for v in label.values):
        return "regression"
    if label.name in CLASSES | LISTS:
        return "classification"
    if len(label.values) > MAX_CLASS_NUMBERS:
        return "regression"
    raise UniterError(
        f"The whole numbers in the column {label.heading!r} could be classes or amounts. "
        "Pass --task classification or --task regression."
    )


def headings_of(profiles: Iterable[Profile]) -> list[str]:
    return [profile.heading for profile in profiles][:20]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold()) or heading


def _texts(row: Row, heading: str) -> list[str]:
    with suppress(UniterError):  # If the column is used, its importer names the row.
        is_list = row.is_list(heading) or row.is_nested(heading)
        return row.texts(heading) if is_list else [row.text(heading)]
    return []
