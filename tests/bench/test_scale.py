import threading
from mmap import MAP_PRIVATE, PAGESIZE, mmap

import pytest

from uniter.bench import scale


def resident(gigabytes):
    """Return that much new memory, past malloc, which may have some to spare."""
    memory = mmap(-1, int(gigabytes * 1e9), MAP_PRIVATE)
    for offset in range(0, len(memory), PAGESIZE):
        memory[offset] = 1
    return memory


def test_a_start_reports_its_corpus_the_memory_it_keeps_and_its_peak(tmp_path, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(scale, "STEPS", 4)
    monkeypatch.setattr("uniter.data.packing.SAMPLE_STEPS", 2)
    overrides = [*scale.generate_corpus(tmp_path, 0.001), "examples_per_step=8"]
    config = scale.load_config(scale.PretrainConfig, "all-data-base", overrides)
    built = scale.build_pretraining(config, scale.World("fp32"))
    kept, sampled, private_gb = [], threading.Event(), scale._private_gb

    def sample():
        memory = private_gb()
        sampled.set()
        return memory

    def build(config, world):
        kept.append(resident(0.2))
        with resident(0.3):
            for _ in range(2):  # the first sample may have begun earlier
                sampled.clear()
                assert sampled.wait(60)
        return built

    monkeypatch.setattr(scale, "_private_gb", sample)
    monkeypatch.setattr(scale, "build_pretraining", build)
    sizes, figures = scale.measure_start(overrides, tmp_path / "cache")
    assert sizes == {"pairs": 9583, "images": 10_000}
    assert (figures["memory_gb"], figures["peak_gb"]) == pytest.approx((0.2, 0.5), abs=0.08)
