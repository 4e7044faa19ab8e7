"""The original UNITER's img_db: an LMDB of arrays, whose name says how it is cut and encoded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgpack
import numpy as np

from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.importers.databases import DATA_FILE, open_database
from uniter.importers.features.original import ARRAYS, Cut, first_regions, read_npz
from uniter.importers.features.source import Image, Source

_COMPRESSED = "_compressed"
_LIST_OF_KEYS = "__keys__"


@contextmanager
def open_img_db(path: Path) -> Iterator[Source]:
    folder = _database_in(path)
    named_cut, counts = _named_cut(folder), _stated_counts(folder)
    compressed = folder.name.endswith(_COMPRESSED)

    def image(key: str, value: bytes) -> Image:
        cut = named_cut or Cut.usual(key)

        def decode() -> Regions:
            arrays = read_npz(value) if compressed else _unpack(value)
            return first_regions(arrays, counts.get(key) or cut.count(arrays))

        return Image(key, f"{folder}, key {key!r}", cut.settings(key), decode)

    with open_database(folder) as (total, records):
        yield Source(
            (image(*record) for record in records if record[0] != _LIST_OF_KEYS), total - 1
        )


def _database_in(path: Path) -> Path:
    if (path / DATA_FILE).is_file():
        return path.absolute()
    folders = sorted(file.parent for file in path.glob(f"*/{DATA_FILE}"))
    if not folders:
        raise UniterError(f"{path} holds no LMDB. Give an img_db's folder, such as img_db/vg.")
    if len({folder.name.removesuffix(_COMPRESSED) for folder in folders}) > 1:
        names = ", ".join(folder.name for folder in folders)
        raise UniterError(f"{path} holds several databases. Give one of them: {names}.")
    return folders[0]


def _named_cut(folder: Path) -> Cut | None:
    name = folder.name.removesuffix(_COMPRESSED)
    if match := re.fullmatch(r"feat_th(\d\.\d+)_max(\d+)_min(\d+)", name):
        return Cut(threshold=float(match[1]), max_boxes=int(match[2]), min_boxes=int(match[3]))
    if match := re.fullmatch(r"feat_numbb(\d+)", name):
        return Cut.first(int(match[1]))
    if name == "all":
        return None
    raise UniterError(
        f"{folder} is not named like an img_db: feat_th0.2_max100_min10, feat_numbb100 or all, "
        f"with or without {_COMPRESSED}. Restore its name; or, for text, use the format txt-db."
    )


def _stated_counts(folder: Path) -> dict[str, int]:
    """These were counted before confidences were rounded to float16, so they can be higher."""
    rule = folder.name.removesuffix(_COMPRESSED).removeprefix("feat_")
    file = folder.with_name(f"nbb_{rule}.json")
    return read_json(file) if file.is_file() else {}


def _unpack(value: bytes) -> dict[str, np.ndarray]:
    """msgpack-numpy's encoding. That library would unpickle object arrays."""
    return {
        name.decode(): np.frombuffer(array[b"data"], array[b"type"]).reshape(array[b"shape"])
        for name, array in msgpack.unpackb(value, raw=True).items()
        if name.decode() in ARRAYS
    }
