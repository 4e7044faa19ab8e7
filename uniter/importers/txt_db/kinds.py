"""What each task keeps in a txt_db's records."""

from functools import cached_property
from typing import Any

import pyarrow as pa

from uniter.errors import UniterError
from uniter.files import read_json
from uniter.importers.databases import decoding
from uniter.importers.flaws import SourceError
from uniter.importers.format import Example
from uniter.importers.txt_db.reader import Reader, Record

_STRINGS, _NUMBERS = pa.list_(pa.string()), pa.list_(pa.float64())


class Captions(Reader):
    name = "txt-db"

    def fields(self, key: str, record: Record) -> Example:
        """Each database numbers its captions afresh, and several go into one table."""
        return {"id": f"{self.folder.stem}/{key}"}


class Vqa(Reader):
    name = "txt-db-vqa"
    targets = {"answers": _STRINGS, "answer_scores": _NUMBERS, "answer_type": pa.string()}

    def fields(self, key: str, record: Record) -> Example:
        # Visual Genome's questions are trained on with VQA's, and repeat their numbers.
        fields: Example = {"id": f"vg/{key}" if record["img_fname"].startswith("vg_") else key}
        if (target := record.get("target")) is not None:
            pairs = list(zip(target["labels"], target["scores"], strict=True))
            fields["answers"] = [_label(self._answers, number) for number, _ in pairs]
            fields["answer_scores"] = [float(score) for _, score in pairs]
        if "answer_type" in record:
            fields["answer_type"] = str(record["answer_type"])
        return fields

    @cached_property
    def _answers(self) -> list[str]:
        for file in (folder / "ans2label.json" for folder in (self.folder, self.folder.parent)):
            if file.is_file():
                with decoding(str(file)):
                    names = {number: name for name, number in read_json(file).items()}
                    return [names[number] for number in range(len(names))]
        raise SourceError(
            "its answers are numbers, and no ans2label.json names them. Copy that file from the "
            f"original UNITER's utils folder into {self.folder} or {self.folder.parent}."
        )


class Nlvr2(Reader):
    name = "txt-db-nlvr2"
    targets = {"label": pa.string()}

    def fields(self, key: str, record: Record) -> Example:
        target = record.get("target")
        return {} if target is None else {"label": _label(["False", "True"], target)}


class SnliVe(Reader):
    name = "txt-db-snli-ve"
    targets = {"label": pa.string()}

    def fields(self, key: str, record: Record) -> Example:
        if not (target := record.get("target")) or not target["labels"]:
            return {}
        [number] = target["labels"]
        return {"label": _label(["contradiction", "entailment", "neutral"], number)}


class Vcr(Reader):
    name = "txt-db-vcr"
    targets = {
        "answer_choices": _STRINGS,
        "rationale_choices": _STRINGS,
        "answer_label": pa.int64(),
        "rationale_label": pa.int64(),
    }
    added_tokens = [f"[person_{k}]" for k in range(81)]

    def fields(self, key: str, record: Record) -> Example:
        fields: Example = {}
        for name, choices, target in [
            ("answer", record["input_ids_as"], record.get("qa_target", -1)),
            ("rationale", record["input_ids_rs"], record.get("qar_target", -1)),
        ]:
            if len(choices) != 4:
                raise UniterError(f"it has {len(choices)} {name}s, not 4. Rebuild the database.")
            fields[f"{name}_choices"] = list(map(self.text, choices))
            fields[f"{name}_label"] = None if target == -1 else _label([0, 1, 2, 3], target)
        return fields


class RefCoco(Reader):
    name = "txt-db-refcoco"
    targets = {"box": _NUMBERS, "width": pa.int64(), "height": pa.int64()}

    def images(self, record: Record) -> list[str]:
        return [f"visual_grounding_coco_gt_{int(record['image_id']):012}.npz"]

    def fields(self, key: str, record: Record) -> Example:
        if (size := self._sizes.get(record["image_id"])) is None:
            raise UniterError(f"images.json lacks the image {record['image_id']}. Copy it again.")
        x, y, width, height = map(float, record["bbox"])
        return {"box": [x, y, width, height]} | size

    @cached_property
    def _sizes(self) -> dict[int, Example]:
        file = self.folder / "images.json"
        if not file.is_file():
            raise SourceError(f"its image's size is in {file}, which is missing. Copy it there.")
        with decoding(str(file)):
            return {
                image["id"]: {side: int(image[side]) for side in ("width", "height")}
                for image in read_json(file)
            }


def _label(labels: list[Any], number: int) -> Any:
    if number not in range(len(labels)):
        raise SourceError(
            f"it has the label {number}, and there are only 0 to {len(labels) - 1}. "
            "Check the format, and any ans2label.json."
        )
    return labels[number]


FORMATS = {kind.name: kind.format() for kind in (Captions, Vqa, Nlvr2, SnliVe, Vcr, RefCoco)}
