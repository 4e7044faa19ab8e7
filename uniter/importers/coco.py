"""COCO caption annotations, such as captions_train2017.json."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from uniter.errors import UniterError
from uniter.importers.flaws import Flaws
from uniter.importers.format import Example, Format, LeftOut
from uniter.importers.json_arrays import first_key, read_array
from uniter.importers.record import Record

# VizWiz flags the texts that do not describe their image.
NOT_CAPTIONS = {
    "is_rejected": LeftOut("they are marked as rejected"),
    "is_precanned": LeftOut("they are marked as precanned"),
}


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example | LeftOut]:
    names, flaws = CocoImages(path, lambda image: image.text("file_name")), Flaws(path)
    for annotation in read_array(path, "annotations"):
        with flaws:
            yield _not_a_caption(annotation) or {
                "id": annotation.text("id"),
                "images": [names.of(annotation)],
                "text": annotation.text("caption"),
            }
    yield from flaws.left_out()


def _not_a_caption(annotation: Record) -> LeftOut | None:
    for flag, left_out in NOT_CAPTIONS.items():
        if annotation.values.get(flag) in (True, "true", "True"):
            return left_out
    return None


class CocoImages[Value]:
    """What `keep` takes from each image of a file in COCO's layout."""

    def __init__(self, path: Path, keep: Callable[[Record], Value]) -> None:
        self._images: dict[str, Value] = {}
        flaws, ambiguous = Flaws(path), set()
        for image in read_array(path, "images"):
            with flaws:
                id_, kept = image.text("id"), keep(image)
                if self._images.setdefault(id_, kept) != kept:
                    ambiguous.add(id_)
                    raise image.error(f"another image has the id {id_}. Make the ids unique.")
        flaws.report()
        for id_ in ambiguous:
            del self._images[id_]

    def of(self, annotation: Record) -> Value:
        if (id_ := annotation.text("image_id")) not in self._images:
            raise annotation.error(
                f"no image has the id {id_}. Add the image, or delete the annotation."
            )
        return self._images[id_]


def name_and_size(image: Record) -> tuple[str, tuple[int, int]]:
    size = image.integer("width", least=1), image.integer("height", least=1)
    return image.text("file_name"), size


def is_coco(path: Path) -> bool:
    """Tell a file in COCO's layout from a table in JSON."""
    try:
        return ".json" in path.name.lower() and bool(first_key(path, ["images"]))
    except UniterError:
        return False


FORMAT = Format(read)
