"""Karpathy's splits of COCO and Flickr, such as dataset_coco.json."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.importers.flaws import Flaws
from uniter.importers.format import Example, Format, LeftOut
from uniter.importers.json_arrays import read_array


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example | LeftOut]:
    flaws = Flaws(path)
    for image in read_array(path, "images"):
        with flaws:
            split = image.text("split").replace("restval", "train")
            shared = {"images": [image.text("filename")], "split": split}
            for sentence in image.records("sentences"):
                with flaws:
                    yield shared | {"id": sentence.text("sentid"), "text": sentence.text("raw")}
    yield from flaws.left_out()


FORMAT = Format(read)
