from uniter.bench import scale
from uniter.bench.scale_data import generate_corpus


def test_a_rank_starts_on_the_generated_corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(scale, "STEPS", 4)
    monkeypatch.setattr("uniter.tasks.packer.SAMPLE_STEPS", 2)
    overrides = [*generate_corpus(tmp_path, 0.001), "examples_per_step=8"]
    sizes, figures = scale.measure_start(overrides, tmp_path / "cache")
    assert sizes == {"pairs": 9583, "images": 10_000}
    assert figures["peak_gb"] >= figures["memory_gb"]
