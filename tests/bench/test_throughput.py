"""The benchmarks are fair: the baseline computes what we compute, on the same examples."""

import json
import shutil
from itertools import count

import pytest
import torch

from uniter.batch import to_device
from uniter.bench import predict, throughput, timing, workload
from uniter.cli.bench import _show_predict
from uniter.cli.main import main
from uniter.model.checkpoint import convert

BASELINES = ["transformers", "transformers-compiled"]


@pytest.fixture
def small(small_config, small_data, monkeypatch):
    """Return the options of a benchmark that takes a moment."""
    monkeypatch.setattr(workload, "IMAGES", 30)
    for sizes in ("CPU_SIZES", "GPU_SIZES"):
        monkeypatch.setattr(throughput, sizes, (2, 20))
    sizes = json.loads((small_data / "model.json").read_text()) | {"vocab_size": 101}
    (path := small_data / "bench.json").write_text(json.dumps(sizes))
    overrides = ["examples_per_step=4", "precision=fp32", "model.dropout=0"]
    return workload.Options(str(path), "short", 1, overrides)


@pytest.fixture
def run(small):
    with workload.generated_run(small) as run:
        yield run


@pytest.fixture
def bench(small, monkeypatch, capsys):
    """Return what runs a benchmark. Each pass takes one second, so a speed is a pass's work."""
    seconds = count()
    monkeypatch.setattr(timing, "clock", lambda device: next(seconds))
    monkeypatch.setattr(throughput, "matmul_limit", lambda *arguments: 1000)

    def bench(name, *options):
        options += (f"--model={small.model}", "--lengths=short", "--repeats=1")
        with torch.compiler.set_stance("force_eager"):
            assert main(["bench", name, *options, *small.overrides]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in options else output

    return bench


def test_the_baseline_gives_our_losses_and_gradients(run):
    ours, theirs = run.model, throughput.with_padded_encoder(run.model)
    assert theirs.uniter.encoder.bert.config._attn_implementation == "sdpa"
    ours.uniter.encoder.load_state_dict(convert(theirs.uniter.encoder.bert.state_dict()))

    def loss_and_gradient(model, step):
        [pack] = to_device(step.packs, "cpu")
        loss = sum(model.pack_losses(pack).values())
        return loss, torch.autograd.grad(loss, model.uniter.img_embeddings.img_linear.weight)

    for step in workload.plan_pass(run)[1]:
        torch.testing.assert_close(
            loss_and_gradient(theirs, step.load_whole(torch.device("cpu"))),
            loss_and_gradient(ours, step.load()),
            atol=1e-4,
            rtol=1e-4,
        )


def test_both_sides_get_the_same_examples(run):
    def examples(steps):
        return sorted(
            (*kind.packer.weights, *pair)
            for kind, pairs in steps
            for pair in zip(pairs.examples, pairs.shown, strict=True)
        )

    bucketed, even = workload.plan_pass(run)
    assert len(bucketed) == len(even) == (48 if torch.cuda.is_available() else 12)
    assert {tuple(step.kind.packer.weights) for step in even} == {
        ("itm", "wra"),
        ("mlm",),
        ("mrfr",),
        ("mrc_kl",),
    }
    assert examples(bucketed) == examples(even)


@pytest.mark.parametrize(
    ("name", "task"), [("pretrain", None), ("vqa", {"name": "vqa", "min_answer_count": 1})]
)
def test_each_side_is_credited_with_the_real_tokens_of_a_pass(small, bench, name, task):
    with workload.generated_run(small, task) as run:
        tokens = sum(int(step.lengths.sum()) for step in workload.plan_pass(run)[0])
    result = bench(name, "--json")
    sides = ["uniter", *BASELINES]
    assert result["tokens_per_second"] == dict.fromkeys(sides, tokens)
    assert result["share_of_matmul_limit"] == dict.fromkeys(sides, tokens / 1000)
    assert list(result["peak_memory_gb"]) == sides
    assert 0.95 < result["baseline_batch_fill"] <= 1


def test_each_side_scores_every_caption_with_every_image(bench):
    result = bench("retrieval", "--json")
    assert result["pairs_per_second"] == dict.fromkeys(["uniter", *BASELINES], 2 * 40)
    paths = {"attention": "grouped", "kernels": False, "compiled": False, "graphs": False}
    assert result.items() >= paths.items()


def test_the_loader_and_webdataset_read_thirty_steps(bench):
    table = bench("loader")
    assert "| uniter     | 120 " in table and "| webdataset | 120 " in table
    assert table.endswith("uniter runs at 1.00x the fastest baseline\n")


def test_zero_needs_the_launcher(small, capsys):
    assert main(["bench", "zero", f"--model={small.model}"]) == 1
    assert "deepspeed --num_gpus 1" in capsys.readouterr().err


def test_prediction_is_timed_in_examples_at_both_sizes(small, monkeypatch, capsys):
    """Each pass takes one second. Exporting is slow and has its own tests, so here it copies."""
    seconds, exports = count(), {}

    def export(model, out, int8):
        exports[shutil.copytree(model, out).name] = int8

    monkeypatch.setattr(timing, "clock", lambda device: next(seconds))
    monkeypatch.setattr(predict, "export", export)
    with torch.compiler.set_stance("force_eager"):
        assert main(["bench", "predict", f"--model={small.model}", "--repeats=1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert exports == ({} if torch.cuda.is_available() else predict.EXPORTS)
    for size, examples in {"1": 16, "64": 64}.items():
        speeds = result["examples_per_second"][size]
        assert speeds.keys() >= {"uniter", *exports, *BASELINES}
        assert set(speeds.values()) == {examples}
    _show_predict(result)
    assert "In batches of 64, uniter runs at 1.00x" in capsys.readouterr().out
