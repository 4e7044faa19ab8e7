"""RefCOCO, RefCOCO+ and RefCOCOg: a pickle such as refs(unc).p, with instances.json beside it."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from uniter.data.text_files import open_source
from uniter.errors import UniterError
from uniter.importers.coco import read_annotations
from uniter.importers.format import Example, Format, Note
from uniter.importers.record import Record
from uniter.importers.referring import TARGETS


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example | Note]:
    refs, instances = _read_refs(path), path.with_name("instances.json")
    objects = _read_objects(instances)
    for ref in refs:
        if (id_ := ref.text("ann_id")) not in objects:
            raise ref.error(f"{instances} has no annotation {id_}. Use the one of this data set.")
        for sentence in ref.records("sentences"):
            if sentence.is_empty("sent"):
                yield "Expressions left out because they are empty"
                continue
            said = {"id": sentence.text("sent_id"), "text": sentence.text("sent")}
            yield objects[id_] | said | {"split": ref.text("split")}


class _DataUnpickler(pickle.Unpickler):
    """A pickle runs code only through the globals that it names, and these files need none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")


def _read_refs(path: Path) -> list[Record]:
    with open_source(path, "rb") as file:
        try:
            refs = list(_DataUnpickler(file, encoding="utf-8").load())
        except Exception as error:  # a damaged pickle can raise anything
            raise UniterError(
                f"{path} is not a pickled list of plain data ({error}). "
                "Give the official refs(unc).p or refs(umd).p, or download it again."
            ) from error
    return [Record(f"{path}, [{number}]", ref) for number, ref in enumerate(refs)]


def _read_objects(path: Path) -> dict[str, Example]:
    """By annotation id, all of an example that does not depend on its expression."""
    objects, true_boxes = {}, defaultdict[str, list[list[float]]](list)
    for note, image in read_annotations(path, _image):
        x, y, width, height = box = note.numbers("bbox", 4)
        (boxes := true_boxes[image["images"][0]]).append([x, y, x + width, y + height])
        objects[note.text("id")] = image | {"box": box, "true_boxes": boxes}
    return objects


def _image(image: Record) -> Example:
    size = {side: image.integer(side, least=1) for side in ("width", "height")}
    return {"images": [image.text("file_name")]} | size


FORMAT = Format(read, TARGETS)
