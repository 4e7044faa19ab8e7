"""RefCOCO, RefCOCO+ and RefCOCOg: a pickle such as refs(unc).p, with instances.json beside it."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from uniter.data.text_files import open_source
from uniter.errors import UniterError
from uniter.importers.coco import CocoImages, name_and_size
from uniter.importers.flaws import Flaws
from uniter.importers.format import Example, Format, LeftOut
from uniter.importers.json_arrays import read_array
from uniter.importers.record import Record
from uniter.importers.referring import TARGETS


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example | LeftOut]:
    refs, instances = _read_refs(path), path.with_name("instances.json")
    objects, flaws = _read_objects(instances), Flaws(path)
    for ref in refs:
        with flaws:
            if (id_ := ref.text("ann_id")) not in objects:
                raise ref.error(f"{instances} has no annotation {id_}. Use this data set's.")
            shared = objects[id_] | {"split": ref.text("split")}
            for sentence in ref.records("sentences"):
                with flaws:
                    if sentence.is_empty("sent"):
                        yield LeftOut("their expression is empty")
                        continue
                    yield shared | {"id": sentence.text("sent_id"), "text": sentence.text("sent")}
    yield from flaws.left_out()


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
    images, flaws = CocoImages(path, name_and_size), Flaws(path)
    for annotation in read_array(path, "annotations"):
        with flaws:
            id_, (name, size) = annotation.text("id"), images.of(annotation)
            x, y, width, height = box = annotation.numbers("bbox", 4)
            (boxes := true_boxes[name]).append([x, y, x + width, y + height])
            image = {"images": [name], "width": size[0], "height": size[1]}
            objects[id_] = image | {"box": box, "true_boxes": boxes}
    flaws.report()
    return objects


FORMAT = Format(read, TARGETS)
