"""Reads Karpathy's splits of COCO and Flickr, such as dataset_coco.json."""

from pathlib import Path

from uniter.data.annotations import Flaws, read_array
from uniter.importers.format import Items, download_format


def read(path: Path, flaws: Flaws) -> Items:
    for image in read_array(path, "images"):
        with flaws:
            split = image.text("split").replace("restval", "train")
            shared = {"images": [image.text("filename")], "split": split}
            for sentence in image.records("sentences"):
                with flaws:
                    yield shared | {"id": sentence.text("sentid"), "text": sentence.text("raw")}


FORMAT = download_format(read)
