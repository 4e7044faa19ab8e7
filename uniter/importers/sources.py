"""Reading all the sources of one import as one stream of examples."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from tqdm import tqdm

from uniter.data.tables import Table
from uniter.errors import UniterError
from uniter.files import atomic
from uniter.importers.format import Example, Format, LeftOut, Note, split_folder, split_in


class Sources:
    """Gives every example an id and a split, counts what is left out, and keeps the boxes."""

    def __init__(
        self, format: Format, paths: Sequence[Path], columns: Mapping[str, str], encoding: str
    ) -> None:
        if not paths:
            raise UniterError("Give at least one source file.")
        if not format.has_columns and columns not in ({}, {"id": ""}):
            raise UniterError("This format has no columns to map. Leave out --column.")
        self._format, self._columns, self._encoding = format, columns, encoding
        self._groups = [paths] if format.joins_sources else [[path] for path in paths]
        self._boxes: dict[str, np.ndarray] = {}
        self.notes, self.left_out, self.table_rows = Counter[Note](), Counter[str](), 0

    def __iter__(self) -> Iterator[Example]:
        numbers, renumber = map(str, count()), self._columns.get("id") == ""
        for path, *others in self._groups:
            folder, example, prefix = split_folder(path), None, None
            split = split_in(path.name) or (folder and split_in(folder.name)) or "train"
            source = self._format.open(path, self._encoding)
            items = self._format.read(source, self._columns, *others)
            for item in tqdm(items, path.name, delay=2, disable=None, unit=" rows"):
                if isinstance(item, Note):
                    self.notes[item] += 1
                    continue
                if isinstance(item, LeftOut):
                    self.left_out[item.reason] += 1
                    continue
                number = next(numbers)
                example = {"id": number, "split": split} | item
                if renumber:
                    example["id"] = number
                if prefix is None:
                    prefix = _image_prefix(folder, example) if isinstance(source, Table) else ""
                if prefix:
                    example["images"] = [prefix + name for name in example["images"]]
                if (boxes := example.pop("true_boxes", None)) is not None:
                    self._boxes[example["images"][0]] = np.array(boxes)
                yield example
            if example is None:
                why = "".join(f" Some are left out because {reason}." for reason in self.left_out)
                raise UniterError(
                    f"{path} holds no examples.{why} Check the file, or leave it out."
                )
            self.table_rows += source.rows_read if isinstance(source, Table) else 0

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


def _image_prefix(folder: Path | None, first: Example) -> str:
    """Names from a split's folder need it in front: train/1.jpg and test/1.jpg are two photos."""
    name = first["images"][0]
    is_inside = folder and not name.startswith(("/", "..")) and os.path.isfile(folder / name)  # noqa: PTH113 (a name may be too long for `is_file`)
    return f"{folder.name}/" if folder and is_inside else ""
