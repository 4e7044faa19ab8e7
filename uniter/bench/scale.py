"""One rank's start-up time and memory at the size of the paper's corpus."""

import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from uniter.bench.scale_data import generate_corpus
from uniter.errors import UniterError
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.pretrain import build_pretraining

STEPS = 100  # enough to draw from each of the 16 pairs of data set and objective


def bench_scale(fraction: float = 1.0) -> dict[str, Any]:
    """`first` starts with empty caches. `later` is any other rank of the node, or a restart."""
    if not 0 < fraction <= 10:
        raise UniterError(f"The fraction is {fraction}. Give one above 0, and at most 10.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        overrides = generate_corpus(folder, fraction)
        starts = {}
        for name in ("first", "later"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                sizes, starts[name] = process.submit(
                    measure_start, overrides, folder / "cache"
                ).result()
        cached = sum(file.stat().st_size for file in (folder / "cache").rglob("*"))
    return sizes | {"cache_gb": cached / 1e9, "starts": starts}


def measure_start(overrides: list[str], cache: Path) -> tuple[dict[str, int], dict[str, float]]:
    """Times and memory leave out Python's imports, which do not grow with the data."""
    os.environ["UNITER_CACHE"] = str(cache)
    config, world = load_config(PretrainConfig, "all-data-base", overrides), World("fp32")
    samples, done = [_private_gb()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(_private_gb())

    threading.Thread(target=sample, daemon=True).start()
    clock, cpu = time.perf_counter(), time.process_time()
    _, _, task = build_pretraining(config, world)
    figures = {"seconds": time.perf_counter() - clock, "cpu_seconds": time.process_time() - cpu}
    for step in range(STEPS):
        task.step(step)
    done.set()
    first, last = samples[0], _private_gb()
    figures |= {"memory_gb": last - first, "peak_gb": max(*samples, last) - first}
    corpora = {source.corpus for source in task.sources}
    images = sum(len(corpus.store.counts) for corpus in corpora)
    return {"pairs": sum(map(len, corpora)), "images": images}, figures


def _private_gb() -> float:
    """Without mapped files, whose pages all ranks share and the kernel can take back."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 1e9
