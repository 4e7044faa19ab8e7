"""What all kinds of txt_db share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lz4.frame
import msgpack
import pyarrow as pa

from uniter.errors import UniterError
from uniter.importers.databases import decoding, open_database
from uniter.importers.flaws import Flaws
from uniter.importers.format import Example, Format, LeftOut
from uniter.importers.txt_db.wordpieces import Detokeniser

Record = dict[str, Any]

# The original trains on restval and trainval, which are parts of COCO's val2014.
_RENAMED_SPLITS = {"restval": "train", "trainval": "train", "devval": "val", "test1": "test"}
_SPLIT = re.compile(r"train|dev|(rest|train|dev)?val|test[AB12]?")


class Reader(ABC):
    """Reads one database of one kind.

    Attributes:
        name: of the format.
        targets: the type of each target column.
        added_tokens: those whose ids follow the tokenizer's own.
    """

    name: str
    targets: Mapping[str, pa.DataType] = {}
    added_tokens: Sequence[str] = ()

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.text = Detokeniser(folder, self.added_tokens)

    @classmethod
    def format(cls) -> Format:
        return Format(cls.read, cls.targets)

    @classmethod
    def read(cls, folder: Path, _: Mapping[str, str]) -> Iterator[Example | LeftOut]:
        with open_database(folder) as (_total, records):
            reader = cls(folder)
            split, flaws = _split(reader.folder.name), Flaws(folder)
            for key, value in records:
                with flaws, decoding(f"{folder}, key {key!r}"):
                    example = reader.example(key, msgpack.unpackb(lz4.frame.decompress(value)))
                    yield example | {"split": split}
        yield from flaws.left_out()

    def example(self, key: str, record: Record) -> Example:
        if self.name not in (fitting := _fitting_formats(record)):
            raise UniterError(f"this is no {self.name} record. Use {' or '.join(fitting)}.")
        shared = {"id": key, "text": self.text(record["input_ids"]), "images": self.images(record)}
        return shared | self.fields(key, record)

    def images(self, record: Record) -> list[str]:
        names = record["img_fname"]
        return [names] if isinstance(names, str) else list(map(str, names))

    @abstractmethod
    def fields(self, key: str, record: Record) -> Example:
        """The targets that the record has, and its id if that is not `key`."""


def _fitting_formats(record: Record) -> list[str]:
    if "input_ids_as" in record:
        return ["txt-db-vcr"]
    if "ann_id" in record and "bbox" in record:
        return ["txt-db-refcoco"]
    if isinstance(record["img_fname"], list):
        return ["txt-db-nlvr2"]
    if "pairID" in record:
        return ["txt-db-snli-ve"]
    if "question_id" in record:
        return ["txt-db-vqa"]
    return ["txt-db-vqa", "txt-db-snli-ve"] if "target" in record else ["txt-db"]


def _split(name: str) -> str:
    """From a name such as refcoco+_testA.db. Those without a split, as vqa_vg.db, are to train."""
    split = next(filter(_SPLIT.fullmatch, re.split(r"[-_.]", name)), "train")
    return _RENAMED_SPLITS.get(split, split)
