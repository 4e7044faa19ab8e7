"""Predictions: ranking them, and writing them whole or not at all."""

import csv
import json
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from uniter.files import atomic
from uniter.tasks.task import Prediction


def ranked(scores: Tensor, top: int) -> list[list[tuple[int, float]]]:
    """Return the `top` places and scores in each row of `scores` [rows, n], the best first."""
    values, places = scores.topk(min(top, scores.shape[1]))
    return [
        list(zip(*row, strict=True)) for row in zip(places.tolist(), values.tolist(), strict=True)
    ]


def named(key: str, names: list[str], scores: Tensor, top: int) -> list[Prediction]:
    """Return the best `names` under `key`, with their scores, for each row of [rows, names]."""
    return [[{key: names[i], "score": score} for i, score in row] for row in ranked(scores, top)]


def write_json_lines(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with atomic(path) as scratch, scratch.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


class LineSpool:
    """JSON Lines that wait on disk, to be written in another order."""

    def __init__(self, path: Path) -> None:
        self._path, self._starts = path, array("q")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    def add(self, rows: Iterable[dict[str, Any]]) -> None:
        with self._path.open("ab") as file:
            for row in rows:
                self._starts.append(file.tell())
                file.write(json.dumps(row).encode() + b"\n")

    def write(self, path: Path, order: Iterable[int]) -> Path:
        with atomic(path) as scratch, scratch.open("wb") as out, self._path.open("rb") as file:
            for number in order:
                file.seek(self._starts[number])
                out.write(file.readline())
        return path


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> Path:
    with atomic(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return path


def write_spreadsheet(path: Path, rows: Iterable[Iterable[Any]]) -> Path:
    """Write CSV for people. Excel needs the BOM, and quotes where it splits at semicolons."""
    with atomic(path) as scratch, scratch.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_as_text, row) for row in rows)
    return path


def number_or_text(identifier: str) -> int | str:
    """Return an id as a number if it is one, as official formats want. "007" stays text."""
    is_number = identifier.isdecimal() and str(int(identifier)) == identifier
    return int(identifier) if is_number else identifier


def _as_text(cell: Any) -> Any:
    """Quote a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
