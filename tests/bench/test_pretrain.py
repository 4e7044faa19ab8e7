"""The benchmark is fair: the baseline computes what we compute, on the same examples."""

import json

import pytest
import torch

from uniter.batch import to_device
from uniter.bench import setup
from uniter.bench.baseline import with_padded_encoder
from uniter.bench.work import Work, same_examples
from uniter.cli.main import main
from uniter.model.checkpoint import convert


@pytest.fixture
def small(small_config, small_data, monkeypatch):
    """The options of a benchmark that takes a moment."""
    monkeypatch.setattr(setup, "IMAGES", 30)
    monkeypatch.setattr("uniter.bench.scoring.CPU_SIZES", (2, 20))
    monkeypatch.setattr("uniter.bench.machine.RATE_SECONDS", 0.01)
    sizes = json.loads((small_data / "model.json").read_text()) | {"vocab_size": 101}
    (path := small_data / "bench.json").write_text(json.dumps(sizes))
    return setup.Options(
        str(path), "short", 1, ["examples_per_step=4", "precision=fp32", "model.dropout=0"]
    )


@pytest.fixture
def start(small):
    with setup.pretraining(small) as run:
        yield run


def test_the_baseline_gives_our_losses_and_gradients(start):
    ours, kinds = start.model, start.kinds
    theirs = with_padded_encoder(ours)
    assert theirs.uniter.encoder.bert.config._attn_implementation == "sdpa"
    ours.uniter.encoder.load_state_dict(convert(theirs.uniter.encoder.bert.state_dict()))

    def loss_and_gradient(model, step):
        [pack] = to_device(step.packs, "cpu")
        loss = sum(model.pack_losses(pack).values())
        return loss, torch.autograd.grad(loss, model.uniter.img_embeddings.img_linear.weight)

    for kind in kinds:
        work = Work(kind, kind.stream.step(0, 4))
        torch.testing.assert_close(
            loss_and_gradient(theirs, work.ready(torch.device("cpu"))),
            loss_and_gradient(ours, work.load()),
            atol=1e-4,
            rtol=1e-4,
        )


def test_both_sides_get_the_same_examples(start):
    def examples(work):
        return sorted(
            (id(kind), *pair)
            for kind, pairs in work
            for pair in zip(pairs.examples, pairs.shown, strict=True)
        )

    bucketed, dealt = same_examples(start.kinds, size=11)
    assert len(bucketed) == len(dealt) == sum(kind.steps for kind in start.kinds)
    assert examples(bucketed) == examples(dealt)


BASELINES = ["transformers", "transformers-compiled"]


@pytest.mark.parametrize(
    ("name", "unit", "others"),
    [
        ("pretrain", "tokens", BASELINES),
        ("vqa", "tokens", BASELINES),
        ("retrieval", "pairs", BASELINES),
        ("loader", "examples", ["webdataset"]),
    ],
)
def test_the_report(small, capsys, name, unit, others):
    options = [f"--model={small.model}", "--lengths=short", "--repeats=1", "--json"]
    options += ["--profile"] * (name == "vqa")
    with torch.compiler.set_stance("force_eager"):
        assert main(["bench", name, *options, *small.overrides]) == 0
    result = json.loads(capsys.readouterr().out)
    speeds = result[f"{unit}_per_second"]
    assert list(speeds) == list(result["peak_memory_gb"]) == ["uniter", *others]
    assert result["speedup"] == speeds["uniter"] / max(speeds[other] for other in others)
    if name == "vqa":
        assert 0 < sum(result["profiles"]["uniter"].values()) <= 1
    if unit == "tokens":
        assert result["baseline_batch_fill"] > 0.95
        assert (
            result["share_of_matmul_limit"]["uniter"] == speeds["uniter"] / result["matmul_limit"]
        )


def test_zero_needs_the_launcher(small, capsys):
    assert main(["bench", "zero", f"--model={small.model}"]) == 1
    assert "deepspeed --num_gpus 1" in capsys.readouterr().err
