"""Visual Genome's region_descriptions.json. Each phrase is a caption of the whole image."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.importers.flaws import Flaws
from uniter.importers.format import Example, Format, LeftOut
from uniter.importers.json_arrays import read_array


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example | LeftOut]:
    flaws = Flaws(path)
    for image in read_array(path):
        with flaws:
            images = [f"{image.text('id')}.jpg"]
            for region in image.records("regions"):
                with flaws:
                    if region.is_empty("phrase"):
                        yield LeftOut("their phrase is empty")
                        continue
                    id_ = region.text("region_id" if "region_id" in region.values else "id")
                    yield {"id": id_, "images": images, "text": region.text("phrase")}
    yield from flaws.left_out()


FORMAT = Format(read)
