"""COCO caption annotations, such as captions_train2017.json."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.errors import UniterError
from uniter.importers.format import Example, Format, caption_example
from uniter.importers.json_arrays import read_array


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example]:
    named = re.search(r"(?<![a-z])(train|val|test)(?![a-z])", path.name.lower())
    split = {"split": named[1]} if named else {}
    names = _file_names(path)
    annotations = read_array(path, "annotations", ["id", "image_id", "caption"])
    for place, (id_, image_id, caption) in annotations:
        if (image := names.get(str(image_id))) is None:
            raise UniterError(
                f"{place}: no image has the id {image_id}. Add the image, or delete the annotation."
            )
        yield caption_example(place, {"id": id_, "image": image, "caption": caption} | split)


def _file_names(path: Path) -> dict[str, str]:
    names: dict[str, str] = {}
    for place, (id_, name) in read_array(path, "images", ["id", "file_name"]):
        if names.setdefault(str(id_), name) != name:
            raise UniterError(f"{place}: another image has the id {id_}. Make the ids unique.")
    return names


FORMAT = Format(read)
