"""A small generated problem for each task. The text alone never decides an answer.

Each image has a colour, which all its regions show, and each region is of a different kind.
"""

import json

import numpy as np
import pyarrow as pa
import yaml
from transformers import BertTokenizer

from uniter.bench.generated import SPECIAL_TOKENS
from uniter.data.examples import write_examples
from uniter.data.store import Manifest, Regions, StoreWriter

COLOURS = ["red", "green", "blue", "white"]
KINDS = ["cat", "dog", "cow", "hen", "pig"]
WORDS = [*COLOURS, *KINDS, "what", "colour", "left", "right", "because", "maybe"]
IMAGES, WIDTH, HEIGHT = 240, 500, 200
STRINGS = pa.list_(pa.string())
COLUMNS = {
    "answers": STRINGS,
    "answer_type": pa.string(),
    "label": pa.string(),
    "labels": STRINGS,
    "value": pa.float64(),
    "answer_choices": STRINGS,
    "rationale_choices": STRINGS,
    "answer_label": pa.int64(),
    "rationale_label": pa.int64(),
    "box": pa.list_(pa.float64()),
    "vectors/noise": pa.list_(pa.float32()),
    "vectors/sound": pa.list_(pa.list_(pa.float32())),
}
LABELS = ("answers", "label", "labels", "value", "answer_label", "rationale_label", "box")


class Problems:
    def __init__(self, folder):
        self.folder, self.rng = folder, np.random.default_rng(0)
        vocabulary = {word: i for i, word in enumerate(SPECIAL_TOKENS + WORDS)}
        BertTokenizer(vocab=vocabulary).save_pretrained(folder / "tokenizer")
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 64, "initializer_range": 0.1}
        (folder / "model.json").write_text(json.dumps(sizes))

        self.colours = self.rng.integers(len(COLOURS), size=IMAGES)
        self.kinds = [
            self.rng.permutation(len(KINDS))[: self.rng.integers(2, 5)] for _ in self.colours
        ]
        manifest = Manifest(detector={"name": "generated"}, feature_size=9, num_classes=6)
        with StoreWriter(folder / "features", manifest) as store:
            for image, (colour, kinds) in enumerate(zip(self.colours, self.kinds, strict=True)):
                features = np.eye(9)[colour] + np.eye(9)[4 + kinds]
                features += self.rng.normal(0, 0.05, features.shape)
                boxes = np.array([[k / 5, 0, (k + 1) / 5, 0.5] for k in range(len(kinds))])
                regions = Regions(features, boxes, 0 * kinds, np.eye(6)[1 + kinds], WIDTH, HEIGHT)
                store.add(f"{image}.jpg", regions)

    def config(self, task):
        """Writes the task's examples. The split `blind` is `test` without its labels."""
        path = self.folder / f"{task}.yaml"
        if path.exists():
            return path
        self.rng = np.random.default_rng(1)
        rows = [self._row(task, number) for number in range(3 * IMAGES)]
        blind = [
            {key: value for key, value in row.items() if key not in LABELS}
            | {"id": f"{row['id']}0000", "split": "blind"}
            for row in rows
            if row["split"] == "test"
        ]
        targets = {name: kind for name, kind in COLUMNS.items() if name in rows[0]}
        write_examples(self.folder / task, rows + blind, targets)
        model = {"preset": str(self.folder / "model.json"), "from_scratch": True, "dropout": 0}
        config = {
            "task": {"name": task},
            "steps": 150,
            "examples_per_step": 32,
            "precision": "fp32",
            "compile": False,
            "model": model | {"tokenizer": str(self.folder / "tokenizer")},
            "optimizer": {"learning_rate": 3e-3, "warmup": 0.1, "max_grad_norm": 1},
            "data": {
                "examples": str(self.folder / task),
                "features": str(self.folder / "features"),
            },
        }
        path.write_text(yaml.safe_dump(config))
        return path

    def _row(self, task, number):
        image = number % IMAGES
        split = {0: "test", 1: "val"}.get(image % 6, "train")
        row = {"id": str(number + 1), "images": [f"{image}.jpg"], "split": split}
        # Far from 0 and 1, as real measurements are. Only `sound` tells the colour.
        rng = np.random.default_rng(number)
        steps = np.eye(4)[self.colours[image]] + rng.normal(0, 0.1, (1 + number % 3, 4))
        row |= {
            "vectors/noise": rng.normal(0, 50, 3).tolist(),
            "vectors/sound": (900 + steps).tolist(),
        }
        return row | getattr(self, f"_{task.replace('-', '_')}")(
            image, COLOURS[self.colours[image]]
        )

    def _vqa(self, image, colour):
        answers = [colour] * 9 + [colour.upper()]
        return {"text": "what colour", "answers": answers, "answer_type": "other"}

    def _retrieval(self, image, colour):
        return {"text": " ".join([colour, *(KINDS[kind] for kind in self.kinds[image])])}

    def _nlvr2(self, image, colour):
        other = (image + 6 * self.rng.integers(1, IMAGES // 6)) % IMAGES  # in the same split
        side = self.rng.choice(["left", "right"])
        is_warm = self.colours[image if side == "left" else other] < 2
        images = [f"{image}.jpg", f"{other}.jpg"]
        return {"text": side, "images": images, "label": str(is_warm)}

    def _snli_ve(self, image, colour):
        if self.rng.random() < 0.2:
            return {"text": "maybe", "label": "neutral"}
        return {
            "text": "red",
            "label": "entailment" if self.colours[image] < 2 else "contradiction",
        }

    def _vcr(self, image, colour):
        answers, reasons = (self.rng.permutation(COLOURS).tolist() for _ in range(2))
        return {
            "text": "what colour [person_2]",
            "images": [f"{image}.jpg"] * 2,
            "answer_choices": answers,
            "rationale_choices": [f"because {reason}" for reason in reasons],
            "answer_label": answers.index(colour),
            "rationale_label": reasons.index(colour),
        }

    def _referring(self, image, colour):
        region = int(self.rng.integers(len(self.kinds[image])))
        return {"text": KINDS[self.kinds[image][region]], "box": [100.0 * region, 0, 100, 100]}

    def _classification(self, image, colour):
        return {"text": "colour", "label": colour}

    def _multilabel(self, image, colour):
        return {"text": "what", "labels": [KINDS[kind] for kind in self.kinds[image]]}

    def _regression(self, image, colour):
        return {"text": "what", "value": 5000.0 + 1000 * self.colours[image]}

    def _counting(self, image, colour):
        return {"text": "what", "value": 1.0 + self.colours[image]}
