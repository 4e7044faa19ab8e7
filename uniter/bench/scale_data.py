"""A generated corpus with as many pairs and images as the paper's, and narrow features."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from uniter.bench.generated import SPECIAL_TOKENS, TEXT_TOKENS, generate
from uniter.data.examples import ROWS_PER_BATCH, examples_schema, write_batches
from uniter.data.store.format import MANIFEST, finished_shards, index_path
from uniter.data.store.writer import IMAGES_PER_SHARD

# Pairs and images.
DATA_SETS = {
    "coco": (533_000, 106_000),
    "vg": (5_060_000, 101_000),
    "cc": (3_000_000, 3_000_000),
    "sbu": (990_000, 990_000),
}
VOCAB_SIZE = 28_996
MODEL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def generate_corpus(folder: Path, fraction: float) -> list[str]:
    """Returns the overrides that point the preset all-data-base at it, with a very small model."""
    # One real shard for training and one for validation. The stores are hard links to them.
    generate(folder / "seed", 2 * IMAGES_PER_SHARD, VOCAB_SIZE, feature_size=8, num_classes=4)
    (folder / "model.json").write_text(json.dumps(MODEL))
    overrides = [f"model.preset={folder / 'model.json'}", "model.from_scratch=true"]
    overrides += [f"model.tokenizer={folder / 'seed' / 'tokenizer'}", f"output={folder / 'run'}"]
    for name, (pairs, images) in DATA_SETS.items():
        shards = max(round(fraction * images / IMAGES_PER_SHARD), 1)
        features, examples = folder / name / "features", folder / name / "examples"
        _link_store(folder / "seed" / "features", features, shards)
        _write_table(examples, max(round(fraction * pairs), 2), shards * IMAGES_PER_SHARD)
        overrides += [f"data.{name}.features={features}", f"data.{name}.examples={examples}"]
    return overrides


def _link_store(seed: Path, folder: Path, shards: int) -> None:
    """Its first shard is for validation."""
    folder.mkdir(parents=True)
    shutil.copy(seed / MANIFEST, folder)
    sources = [(shard, pq.read_table(index_path(shard))) for shard in finished_shards(seed)]
    for number in range(1 + shards):
        source, index = sources[min(number, 1)]
        (shard := folder / f"0000-{number:06d}.tar").hardlink_to(source)
        keys = _keys(number * IMAGES_PER_SHARD + np.arange(IMAGES_PER_SHARD), folder.parent.name)
        pq.write_table(
            index.set_column(0, "key", keys).replace_schema_metadata(index.schema.metadata),
            index_path(shard),
            write_page_checksum=True,
        )


def _write_table(folder: Path, pairs: int, images: int) -> None:
    """Its rows are in no order of their images."""
    rng, schema = np.random.default_rng(0), examples_schema()
    words = pa.array([f"w{i}" for i in range(VOCAB_SIZE - len(SPECIAL_TOKENS))])
    shown = np.r_[np.arange(IMAGES_PER_SHARD), IMAGES_PER_SHARD + rng.permutation(pairs) % images]

    def batch(start: int) -> pa.RecordBatch:
        own = shown[start : start + ROWS_PER_BATCH]
        ends = np.r_[0, (TEXT_TOKENS.draw(len(own), rng) - 2).cumsum()]
        texts = pa.ListArray.from_arrays(ends, words.take(rng.integers(len(words), size=ends[-1])))
        columns: list[Any] = [
            pa.array(start + np.arange(len(own))).cast(pa.string()),
            pc.binary_join(texts, " "),
            pa.ListArray.from_arrays(np.arange(len(own) + 1), _keys(own, folder.parent.name)),
            pc.if_else(own < IMAGES_PER_SHARD, "val", "train"),
        ]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    write_batches(folder, map(batch, range(0, len(shown), ROWS_PER_BATCH)), schema)


def _keys(numbers: np.ndarray, name: str) -> pa.Array:
    digits = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 12, "0")
    return pc.binary_join_element_wise(f"{name}_", digits, ".jpg", "")
