"""Reads the original UNITER's txt_db: an LMDB of tokenised examples, with JSON files beside it."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import lz4.frame
import msgpack
import pyarrow as pa
from tokenizers import Tokenizer

from uniter.data.annotations import Flaws, SourceError
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.importers.databases import decoding, open_database
from uniter.importers.format import STRINGS, Example, Items, download_format

Record = dict[str, Any]

DEFAULT_TOKENIZER = "bert-base-cased"
# Training reads a literal "[UNK]" as plain text, so a character that BERT lacks stands for it.
UNKNOWN = "\N{APL FUNCTIONAL SYMBOL QUAD QUESTION}"
PERSON_TOKENS = [f"[person_{k}]" for k in range(81)]

# The original trains on restval and trainval, which are parts of COCO's val2014.
_RENAMED_SPLITS = {"restval": "train", "trainval": "train", "devval": "val", "test1": "test"}
_SPLIT = re.compile(r"train|dev|(rest|train|dev)?val|test[AB12]?")


class TextDatabase:
    """The tokenizer and the JSON files that give a database's records their meaning."""

    def __init__(self, folder: Path, added_tokens: Sequence[str]) -> None:
        self.folder = folder.absolute()
        tokenizer = _named_tokenizer(folder / "meta.json")
        tokenizer.add_tokens(list(added_tokens))
        tokenizer.encode_special_tokens = True
        self._pieces = {id_: _written(piece) for piece, id_ in tokenizer.get_vocab().items()}
        # BERT tokenises each word by itself, and most words come again.
        self._ids = lru_cache(2**18)(
            lambda word: tokenizer.encode(word, add_special_tokens=False).ids
        )

    def text(self, ids: list[int]) -> str:
        """Turn wordpiece ids back into text that tokenises to the same ids."""
        text = "".join([self._pieces.get(id_, "") for id_ in ids]).lstrip()
        if [id_ for word in text.split() for id_ in self._ids(word)] != ids:
            raise UniterError(
                f"no text tokenises to its ids {ids}; the nearest is {text!r}. Check the tokenizer "
                "that meta.json names, or import the official annotations instead."
            )
        return text

    @cached_property
    def answers(self) -> list[str]:
        for file in (folder / "ans2label.json" for folder in (self.folder, self.folder.parent)):
            if file.is_file():
                with decoding(str(file)):
                    names = {number: name for name, number in read_json(file).items()}
                    return [names[number] for number in range(len(names))]
        raise SourceError(
            "its answers are numbers, and no ans2label.json names them. Copy that file from the "
            f"original UNITER's utils folder into {self.folder} or {self.folder.parent}."
        )

    @cached_property
    def image_sizes(self) -> dict[int, Example]:
        file = self.folder / "images.json"
        if not file.is_file():
            raise SourceError(f"its image's size is in {file}, which is missing. Copy it there.")
        with decoding(str(file)):
            return {
                image["id"]: {side: int(image[side]) for side in ("width", "height")}
                for image in read_json(file)
            }


def _written(piece: str) -> str:
    if piece == "[UNK]":
        return f" {UNKNOWN}"
    return piece.removeprefix("##") if re.fullmatch(r"##.+|[.,?!]", piece) else f" {piece}"


def _named_tokenizer(meta: Path) -> Tokenizer:
    fields = read_json(meta) if meta.is_file() else {}
    with decoding(str(meta)):
        names = filter(None, map(fields.get, ("bert", "toker", "tokenizer")))
        name = re.sub("^bert-", "google-bert/bert-", next(names, DEFAULT_TOKENIZER))
    try:
        return Tokenizer.from_pretrained(name)
    except Exception as error:  # tokenizers raises no narrower type
        cause = str(error).strip().partition("\n")[0]
        raise UniterError(
            f"The tokenizer {name} cannot be loaded ({cause}). "
            f"Check the connection to the Hugging Face hub, and the name in {meta}."
        ) from error


def _read(name: str, fields: Callable[..., Example], folder: Path, flaws: Flaws) -> Items:
    """Read a database in the format `name`. `fields` gives a record's images and targets."""
    with open_database(folder) as (_total, records):
        database = TextDatabase(folder, PERSON_TOKENS if name == "txt-db-vcr" else ())
        split = _split(database.folder.name)
        for key, value in records:
            with flaws, decoding(f"{folder}, key {key!r}"):
                record = msgpack.unpackb(lz4.frame.decompress(value))
                if name not in (fitting := _fitting_formats(record)):
                    raise UniterError(f"this is no {name} record. Use {' or '.join(fitting)}.")
                example = {"id": key, "text": database.text(record["input_ids"]), "split": split}
                yield example | fields(database, key, record)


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
    """Return the split in a name such as refcoco+_testA.db. Without one, it is train."""
    split = next(filter(_SPLIT.fullmatch, re.split(r"[-_.]", name)), "train")
    return _RENAMED_SPLITS.get(split, split)


def _caption(database: TextDatabase, key: str, record: Record) -> Example:
    # Each database numbers its captions afresh, and several go into one table.
    return _images(record) | {"id": f"{database.folder.stem}/{key}"}


def _vqa(database: TextDatabase, key: str, record: Record) -> Example:
    # Visual Genome's questions are trained on with VQA's, and repeat their numbers.
    fields = _images(record) | {"id": f"vg/{key}" if record["img_fname"].startswith("vg_") else key}
    if (target := record.get("target")) is not None:
        pairs = list(zip(target["labels"], target["scores"], strict=True))
        fields["answers"] = [_label(database.answers, number) for number, _ in pairs]
        fields["answer_scores"] = [float(score) for _, score in pairs]
    if "answer_type" in record:
        fields["answer_type"] = str(record["answer_type"])
    return fields


def _nlvr2(database: TextDatabase, key: str, record: Record) -> Example:
    target = record.get("target")
    return _images(record) | {
        "label": None if target is None else _label(["False", "True"], target)
    }


def _snli_ve(database: TextDatabase, key: str, record: Record) -> Example:
    if not (target := record.get("target")) or not target["labels"]:
        return _images(record)
    [number] = target["labels"]
    return _images(record) | {"label": _label(["contradiction", "entailment", "neutral"], number)}


def _vcr(database: TextDatabase, key: str, record: Record) -> Example:
    fields = _images(record)
    for name, choices, target in [
        ("answer", record["input_ids_as"], record.get("qa_target", -1)),
        ("rationale", record["input_ids_rs"], record.get("qar_target", -1)),
    ]:
        if len(choices) != 4:
            raise UniterError(f"it has {len(choices)} {name}s, not 4. Rebuild the database.")
        fields[f"{name}_choices"] = list(map(database.text, choices))
        fields[f"{name}_label"] = None if target == -1 else _label([0, 1, 2, 3], target)
    return fields


def _refcoco(database: TextDatabase, key: str, record: Record) -> Example:
    image = f"visual_grounding_coco_gt_{int(record['image_id']):012}.npz"
    if (size := database.image_sizes.get(record["image_id"])) is None:
        raise UniterError(f"images.json lacks the image {record['image_id']}. Copy it again.")
    x, y, width, height = map(float, record["bbox"])
    return {"images": [image], "box": [x, y, width, height]} | size


def _images(record: Record) -> Example:
    names = record["img_fname"]
    return {"images": [names] if isinstance(names, str) else list(map(str, names))}


def _label(labels: list[Any], number: int) -> Any:
    if number not in range(len(labels)):
        raise SourceError(
            f"it has the label {number}, and there are only 0 to {len(labels) - 1}. "
            "Check the format, and any ans2label.json."
        )
    return labels[number]


_NUMBERS = pa.list_(pa.float64())
_VCR_TARGETS = dict.fromkeys(["answer_choices", "rationale_choices"], STRINGS)
_VCR_TARGETS |= dict.fromkeys(["answer_label", "rationale_label"], pa.int64())
_KINDS: dict[str, tuple[Callable[..., Example], dict[str, pa.DataType]]] = {
    "txt-db": (_caption, {}),
    "txt-db-vqa": (
        _vqa,
        {"answers": STRINGS, "answer_scores": _NUMBERS, "answer_type": pa.string()},
    ),
    "txt-db-nlvr2": (_nlvr2, {"label": pa.string()}),
    "txt-db-snli-ve": (_snli_ve, {"label": pa.string()}),
    "txt-db-vcr": (_vcr, _VCR_TARGETS),
    "txt-db-refcoco": (_refcoco, {"box": _NUMBERS, "width": pa.int64(), "height": pa.int64()}),
}
FORMATS = {
    name: download_format(partial(_read, name, fields), targets)
    for name, (fields, targets) in _KINDS.items()
}
