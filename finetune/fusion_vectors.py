"""Prepares movies, mosi or mfeat as one .npz of ready vectors. finetune/fusions.sh calls it.

python finetune/fusion_vectors.py NAME SOURCE WORK
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from tqdm import trange
from transformers import AutoModel, AutoTokenizer

from uniter.data.store import FeatureStore
from uniter.extract import build_detector, extract
from uniter.files import atomic

Arrays = dict[str, np.ndarray]

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def movies(source: Path, work: Path) -> Arrays:
    """Encode the plots in SOURCE/movies.csv and the SOURCE/posters.zip with frozen networks."""
    with (source / "movies.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    extract(source / "posters.zip", work / "posters", build_detector("grid", image_size=128))
    store = FeatureStore(work / "posters")
    places = {key: row for row, key in enumerate(store.keys.to_pylist())}
    regions = store.views("features", np.array([places[f"{row['id']}.jpg"] for row in rows]))
    return {
        **{name: np.array([row[name] for row in rows]) for name in ("id", "split", "genres")},
        "plot": _sentence_vectors([row["plot"] for row in rows]),
        "poster": np.stack([whole_then_grid[0] for whole_then_grid in regions]),
    }


def mosi(source: Path, work: Path) -> Arrays:
    """Add the splits, and the videos by which validation is later carved out."""
    arrays = dict(np.load(source))
    return arrays | {
        "split": np.where(arrays["is_test"], "test", "train"),
        "group": arrays["video_id"],
    }


def mfeat(source: Path, work: Path) -> Arrays:
    """Train on the even rows and test on the odd, as the baseline does."""
    arrays = dict(np.load(source))
    return arrays | {"split": np.where(np.arange(len(arrays["label"])) % 2, "test", "train")}


@torch.no_grad()
def _sentence_vectors(texts: list[str]) -> np.ndarray:
    tokenizer = AutoTokenizer.from_pretrained(SENTENCE_ENCODER)
    model = AutoModel.from_pretrained(SENTENCE_ENCODER)
    order, vectors = np.argsort([len(tokenizer.tokenize(text)) for text in texts]), []
    for start in trange(0, len(texts), 64, desc="Encoding plots"):
        batch = [texts[i] for i in order[start : start + 64]]
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        vectors.append((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(vectors).numpy()[order.argsort()]


def main(name: str, source: str, work: str) -> None:
    path = Path(work) / "vectors.npz"
    if not path.exists():
        arrays = {"movies": movies, "mosi": mosi, "mfeat": mfeat}[name](Path(source), Path(work))
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
