"""Reading all the sources of one import as one stream of examples."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from tqdm import tqdm

from uniter.errors import UniterError
from uniter.files import atomic
from uniter.importers.format import Example, Format, Note, split_in


class Sources:
    """Gives every example an id and a split, and sets aside the notes and the true boxes."""

    def __init__(self, format: Format, paths: Sequence[Path], columns: Mapping[str, str]) -> None:
        if not paths:
            raise UniterError("Give at least one source file.")
        if not format.has_columns and columns not in ({}, {"id": ""}):
            raise UniterError("This format has no columns to map. Leave out --column.")
        self._format, self._columns = format, columns
        self._groups = [paths] if format.joins_sources else [[path] for path in paths]
        self._boxes: dict[str, np.ndarray] = {}
        self.notes = Counter[Note]()

    def __iter__(self) -> Iterator[Example]:
        numbers, renumber = map(str, count()), self._columns.get("id") == ""
        for path, *others in self._groups:
            split, example = split_in(path.name) or "train", None
            items = self._format.read(path, self._columns, *others)
            for item in tqdm(items, path.name, delay=2, disable=None, unit=" rows"):
                if isinstance(item, Note):
                    self.notes[item] += 1
                    continue
                number = next(numbers)
                example = {"id": number, "split": split} | item
                if renumber:
                    example["id"] = number
                if (boxes := example.pop("true_boxes", None)) is not None:
                    self._boxes[example["images"][0]] = np.array(boxes)
                yield example
            if example is None:
                raise UniterError(f"{path} holds no examples. Check the file, or leave it out.")

    def write_boxes(self, path: Path) -> Path | None:
        """Write the true boxes, if there were any, as `uniter extract --boxes` reads them."""
        if not self._boxes:
            return None
        with atomic(path) as scratch, scratch.open("w") as file:
            for image, boxes in self._boxes.items():
                for x1, y1, x2, y2 in boxes.tolist():
                    row = {"image": image, "x1": x1, "y1": y1, "x2": x2, "y2": y2}
                    print(json.dumps(row), file=file)
        return path
