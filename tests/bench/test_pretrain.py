"""The benchmark is fair: the baseline computes what we compute, on the same examples."""

import copy

import pytest
import torch

from uniter.batch import to_device
from uniter.bench import pretrain as bench
from uniter.bench.baseline import PaddedEncoder
from uniter.model.original import convert
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.pretrain import build_pretraining


@pytest.fixture
def start(small_config):
    config = load_config(PretrainConfig, small_config, ["output=unused", "data.small.mix.mrc=0"])
    model, _, task = build_pretraining(config, World("fp32"))
    return model, task


def test_the_baseline_gives_our_losses_and_gradients(start):
    ours, task = start
    theirs = copy.deepcopy(ours)
    theirs.uniter.encoder = PaddedEncoder(ours.config)
    assert theirs.uniter.encoder.bert.config._attn_implementation == "sdpa"
    ours.uniter.encoder.load_state_dict(convert(theirs.uniter.encoder.bert.state_dict()))

    def loss_and_gradient(model, step):
        [pack] = to_device(step.packs, "cpu")
        loss = sum(model.pack_losses(pack).values())
        return loss, torch.autograd.grad(loss, model.uniter.img_embeddings.img_linear.weight)

    for source in task.sources:
        pairs = source.stream.step(0, 11)
        torch.testing.assert_close(
            loss_and_gradient(theirs, bench.ready_step(source, pairs, torch.device("cpu"))),
            loss_and_gradient(ours, source.packer.load(source.draft(pairs, 0))),
            atol=1e-4,
            rtol=1e-4,
        )


def test_both_sides_get_the_same_examples(start):
    _, task = start

    def examples(work):
        return sorted(
            (source.objective, *pair)
            for source, pairs in work
            for pair in zip(pairs.examples, pairs.shown, strict=True)
        )

    bucketed, dealt = bench.same_examples(task.sources, size=11, cycles=2)
    assert len(bucketed) == len(dealt) == 12
    assert examples(bucketed) == examples(dealt)


def test_the_report(small_data, monkeypatch):
    monkeypatch.setattr(bench, "IMAGES", 30)
    with torch.compiler.set_stance("force_eager"):
        result = bench.bench_pretrain(str(small_data / "model.json"), 4, "fp32", repeats=1)
    speeds = result["tokens_per_second"]
    assert list(speeds) == ["uniter", "transformers", "transformers-compiled"]
    assert result["speedup"] == speeds["uniter"] / max(list(speeds.values())[1:])
    assert result["baseline_batch_fill"] > 0.95
