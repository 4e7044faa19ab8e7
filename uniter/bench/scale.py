"""One rank's start-up time and memory, on a generated corpus with as many pairs as the paper's."""

import multiprocessing
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from uniter.bench.generated import SPECIAL_TOKENS, TEXT_TOKENS, VOCAB_SIZE, generate
from uniter.data.examples import ROWS_PER_BATCH, examples_schema, write_batches
from uniter.data.store.format import MANIFEST, finished_shards, index_path
from uniter.data.store.writer import IMAGES_PER_SHARD
from uniter.errors import UniterError
from uniter.files import write_json
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.pretrain import build_pretraining

PAIRS_AND_IMAGES = {
    "coco": (533_000, 106_000),
    "vg": (5_060_000, 101_000),
    "cc": (3_000_000, 3_000_000),
    "sbu": (990_000, 990_000),
}
MODEL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
STEPS = 100  # enough to draw from each of the 16 pairs of data set and objective


def bench_scale(fraction: float, tune_process: Callable[[], None]) -> dict[str, Any]:
    """Measure two starts, each in a new process that first calls `tune_process`.

    `first` finds an empty cache. `later` stands for any other rank of the node, or a restart.
    """
    if not 0 < fraction <= 10:
        raise UniterError(f"The fraction is {fraction}. Give one above 0, and at most 10.")
    with TemporaryDirectory(prefix="uniter-bench-") as scratch:
        overrides, cache = generate_corpus(Path(scratch), fraction), Path(scratch, "cache")
        starts = {}
        for name in ("first", "later"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), tune_process) as rank:
                sizes, starts[name] = rank.submit(measure_start, overrides, cache).result()
        cached = sum(file.stat().st_size for file in cache.rglob("*"))
    return sizes | {"cache_gb": cached / 1e9, "starts": starts}


def measure_start(overrides: list[str], cache: Path) -> tuple[dict[str, int], dict[str, float]]:
    """Return the corpus's size, and a start's time and memory without Python's imports."""
    os.environ["UNITER_CACHE"] = str(cache)
    config, world = load_config(PretrainConfig, "all-data-base", overrides), World("fp32")
    samples, done = [_private_gb()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(_private_gb())

    threading.Thread(target=sample, daemon=True).start()
    clock, cpu = time.perf_counter(), time.process_time()
    _, _, plan = build_pretraining(config, world)
    figures = {"seconds": time.perf_counter() - clock, "cpu_seconds": time.process_time() - cpu}
    for step in range(STEPS):
        plan.step(step)
    done.set()
    first, last = samples[0], _private_gb()
    figures |= {"memory_gb": last - first, "peak_gb": max(*samples, last) - first}
    corpora = {source.corpus for source in plan.sources}
    images = sum(len(corpus.store.counts) for corpus in corpora)
    return {"pairs": sum(map(len, corpora)), "images": images}, figures


def _private_gb() -> float:
    """Return the resident memory without mapped files, which all ranks share."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 1e9


def generate_corpus(folder: Path, fraction: float) -> list[str]:
    """Write the corpus, and return the overrides that point the preset all-data-base at it."""
    generate(folder / "seed", 2 * IMAGES_PER_SHARD, feature_size=8, num_classes=4)
    write_json(folder / "model.json", MODEL)
    overrides = [f"model.preset={folder}/model.json", "model.from_scratch=true"]
    overrides += [f"model.tokenizer={folder}/seed/tokenizer", f"output={folder}/run"]
    for name, (pairs, images) in PAIRS_AND_IMAGES.items():
        shards = max(round(fraction * images / IMAGES_PER_SHARD), 1)
        features, examples = folder / name / "features", folder / name / "examples"
        _link_store(folder / "seed" / "features", features, shards)
        _write_table(examples, max(round(fraction * pairs), 2), shards * IMAGES_PER_SHARD)
        overrides += [f"data.{name}.features={features}", f"data.{name}.examples={examples}"]
    return overrides


def _link_store(seed: Path, folder: Path, shards: int) -> None:
    """Make a store of hard links under new keys: one shard for validation, then `shards` more."""
    folder.mkdir(parents=True)
    shutil.copy(seed / MANIFEST, folder)
    validation, train = ((path, pq.read_table(index_path(path))) for path in finished_shards(seed))
    for number, (source, index) in enumerate([validation, *[train] * shards]):
        (shard := folder / f"0000-{number:06d}.tar").hardlink_to(source)
        keys = _keys(number * IMAGES_PER_SHARD + np.arange(IMAGES_PER_SHARD), folder.parent.name)
        renamed = index.set_column(0, "key", keys).replace_schema_metadata(index.schema.metadata)
        pq.write_table(renamed, index_path(shard), write_page_checksum=True)


def _write_table(folder: Path, pairs: int, images: int) -> None:
    """Write a caption for each validation image, then `pairs` more in no order of their images."""
    rng, schema = np.random.default_rng(0), examples_schema()
    words = pa.array([f"w{i}" for i in range(VOCAB_SIZE - len(SPECIAL_TOKENS))])
    shown = np.r_[np.arange(IMAGES_PER_SHARD), IMAGES_PER_SHARD + rng.permutation(pairs) % images]

    def batch(start: int) -> pa.RecordBatch:
        part = shown[start : start + ROWS_PER_BATCH]
        ends = np.r_[0, (TEXT_TOKENS.draw(len(part), rng) - 2).cumsum()]
        texts = pa.ListArray.from_arrays(ends, words.take(rng.integers(len(words), size=ends[-1])))
        columns: list[Any] = [
            pa.array(start + np.arange(len(part))).cast(pa.string()),
            pc.binary_join(texts, " "),
            pa.ListArray.from_arrays(np.arange(len(part) + 1), _keys(part, folder.parent.name)),
            pc.if_else(part < IMAGES_PER_SHARD, "val", "train"),
        ]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    write_batches(folder, map(batch, range(0, len(shown), ROWS_PER_BATCH)), schema)


def _keys(numbers: np.ndarray, name: str) -> pa.Array:
    digits = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 12, "0")
    return pc.binary_join_element_wise(f"{name}_", digits, ".jpg", "")
