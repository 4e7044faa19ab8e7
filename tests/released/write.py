"""Writes `files/` with the code of commit 6f5ebca, from generated photos and texts.

    PYTHONPATH=CHECKOUT_OF_6f5ebca python tests/released/write.py

Each run is left as if stopped half way. `last/` holds its last weights, and `models/` its model.
The one edit is that `/project` takes the place of the folder's own path.
"""

import json
import os
import shutil
from itertools import product
from pathlib import Path

from transformers import BertTokenizer

from tests.inference.search.photos import Reader, draw
from uniter import PhotoSearch, Predictor
from uniter.cli.main import main
from uniter.extract import extract
from uniter.train.evaluate import evaluate

FILES = Path(__file__).resolve().with_name("files")
SCENES = list(product(["red", "green", "blue"], ["cat dog", "cow hen", "dog cow", "hen cat"]))
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] red green blue cat dog cow hen which grade".split()
# Spellings that 6f5ebca made one answer.
GRADES = {"red": "B+", "green": "B-", "blue": "Two"}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SHARED = {
    "steps": 4,
    "save_every": 2,
    "validate_every": 2,
    "examples_per_step": 4,
    "optimizer": {"learning_rate": 0.01, "eps": 0.0001},
}
PRETRAINED = {"checkpoint": "models/pretrain", "dropout": 0}
CAPTIONS = {"examples": "captions", "features": "store"}
CONFIGS = {
    "pretrain": {
        "model": {
            "preset": "sizes.json",
            "from_scratch": True,
            "tokenizer": "tokenizer",
            "dropout": 0,
        },
        "data": {"scenes": CAPTIONS | {"mix": {"mlm": 1, "itm": 1, "mrfr": 1}}},
    },
    "vqa": {
        "model": PRETRAINED,
        "task": {"name": "vqa", "min_answer_count": 1},
        "data": {"examples": "questions", "features": "store"},
    },
    "retrieval": {
        "model": PRETRAINED,
        "task": {"name": "retrieval", "contrastive": True, "group": 4, "shortlist": 6},
        "data": CAPTIONS,
    },
}


def write_data():
    captions, questions = ["image,caption"], ["image,question,answer"]
    for number, (colour, kinds) in enumerate(SCENES):
        draw(Path(f"photos/{colour}/{number}.png"), f"{colour} {kinds}")
        captions.append(f"{number}.png,{colour} {kinds}")
        questions.append(f"{number}.png,which grade,{GRADES[colour]}")
    extract("photos", "store", Reader())
    for format, name, lines in ("captions", "captions", captions), ("vqa", "questions", questions):
        Path(f"{name}.csv").write_text("\n".join(lines) + "\n")
        assert main(["import", format, f"{name}.csv", "--out", name, "--holdout", "0.3"]) == 0
    BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained("tokenizer")
    Path("sizes.json").write_text(json.dumps(SIZES))


def write_run(name):
    run = Path("runs", name)
    Path(f"{name}.yaml").write_text(json.dumps({"output": str(run)} | SHARED | CONFIGS[name]))
    assert main(["pretrain" if name == "pretrain" else "finetune", f"{name}.yaml"]) == 0
    shutil.copytree(
        run / "checkpoints/4",
        f"last/{name}",
        ignore=lambda _, names: set(names) - {"model.safetensors"},
    )
    shutil.move(run / "model", f"models/{name}")
    for folder in "checkpoints/4", "tensorboard":
        shutil.rmtree(run / folder)
    (run / "run.json").write_text((run / "run.json").read_text().replace(str(FILES), "/project"))


def write_answers():
    vqa, retrieval = (
        Predictor.from_pretrained(f"models/{name}", "cpu", detector=Reader())
        for name in ("vqa", "retrieval")
    )
    answers = {
        "scores": {
            name: evaluate(f"models/{name}", table, "store", "val")
            for name, table in (("vqa", "questions"), ("retrieval", "captions"))
        },
        "prediction": vqa("photos/red/0.png", "which grade"),
        "hits": PhotoSearch(retrieval, "photos", "index")("red cat dog").hits,
    }
    Path("answers.json").write_text(json.dumps(answers, indent=2) + "\n")


if __name__ == "__main__":
    (FILES / "models").mkdir(parents=True)
    os.chdir(FILES)
    write_data()
    for name in CONFIGS:
        write_run(name)
    write_answers()
    for lock in FILES.rglob(".*lock"):
        lock.unlink()
