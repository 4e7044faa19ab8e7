"""The TSV files of bottom-up attention, LXMERT and VOLTA: an image on each line."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from uniter.data.store import Regions
from uniter.data.text_files import open_source
from uniter.errors import UniterError
from uniter.importers.features.source import Image, Source

_TEN = "id height width objects_id objects_conf attrs_id attrs_conf num_boxes boxes features"
_LAYOUTS = {
    6: "id width height num_boxes boxes features".split(),
    10: _TEN.split(),
    13: f"{_TEN} cls_prob attrs classes".split(),
}
_OVERHANG = 0.02  # annotated boxes can stick out of their image a little


@contextmanager
def open_tsv(path: Path) -> Iterator[Source]:
    # Not through `read_lines`: a line with 100 boxes is longer than it allows.
    with open_source(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        yield Source(
            Image(
                key=line.partition("\t")[0].strip(),
                place=f"{path}, line {number}",
                settings={"boxes": "as in the TSV"},
                decode=partial(_decode, line),
            )
            for number, line in enumerate(file, start=1)
            if not line.isspace()
        )


def _decode(line: str) -> Regions:
    cells = line.rstrip().split("\t")
    if len(cells) not in _LAYOUTS:
        raise UniterError(
            f"it has {len(cells)} columns, not 6, 10 or 13. Check the format, or copy it again."
        )
    row = dict(zip(_LAYOUTS[len(cells)], cells, strict=True))
    width, height, count = (int(row[name]) for name in ("width", "height", "num_boxes"))

    def array(name: str, *shape: int) -> np.ndarray:
        values = base64.b64decode(row[name], validate=True)
        return np.frombuffer(values, "<f4").reshape(count, *shape)

    boxes, size = array("boxes", 4), np.array([width, height] * 2)
    if size.min() < 1 or (boxes > size * (1 + _OVERHANG)).any():
        raise UniterError(
            f"its boxes reach x={boxes[:, 2].max():.0f} and y={boxes[:, 3].max():.0f}, in an image "
            f"{width} wide and {height} high. With {len(cells)} columns, the {list(row)[1]} comes "
            "first. Correct the sizes."
        )
    return Regions(
        features=array("features", -1),
        boxes=boxes / size,
        confidences=array("objects_conf") if "objects_conf" in row else np.ones(count),
        soft_labels=array("cls_prob", -1) if "cls_prob" in row else None,
        width=width,
        height=height,
    )
