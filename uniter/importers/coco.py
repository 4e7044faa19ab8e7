"""COCO caption annotations, such as captions_train2017.json."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from uniter.importers.format import Example, Format
from uniter.importers.json_arrays import read_array
from uniter.importers.record import Record, Value


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example]:
    for note, name in read_annotations(path, lambda image: image.text("file_name")):
        yield {"id": note.text("id"), "images": [name], "text": note.text("caption")}


def read_annotations(path: Path, keep: Callable[[Record], Value]) -> Iterator[tuple[Record, Value]]:
    """Each annotation of a file in COCO's layout, and what `keep` took from its image."""
    images: dict[str, Value] = {}
    for image in read_array(path, "images"):
        id_, kept = image.text("id"), keep(image)
        if images.setdefault(id_, kept) != kept:
            raise image.error(f"another image has the id {id_}. Make the ids unique.")
    for note in read_array(path, "annotations"):
        if (id_ := note.text("image_id")) not in images:
            raise note.error(f"no image has the id {id_}. Add the image, or delete the annotation.")
        yield note, images[id_]


FORMAT = Format(read)
