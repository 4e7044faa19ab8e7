"""Prediction and scoring take the kernels where they have passed, on a CPU that pretends."""

import pytest
import torch

from tests.inference.predict.test_tasks import rows_of
from tests.pretend_gpu import interpreting
from uniter import Predictor, UniterConfig
from uniter.batch import Capacity
from uniter.inference import predictor as predicting
from uniter.loading import self_check
from uniter.model.encoder import Block
from uniter.train.evaluate import evaluate

faults = pytest.importorskip("tests.train.faults", reason="needs Triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="pretends that a CPU is a GPU")


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    sizes = tmp_path_factory.mktemp("sizes") / "model.json"
    sizes.write_text(
        '{"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, '
        '"intermediate_size": 64}'
    )
    return trained("vqa", f"model.preset={sizes}", "steps=2")


@pytest.fixture
def calls(model, monkeypatch, tmp_path):
    """List each "check", which runs in this process, and each other call of a "fused" block."""
    calls = []

    def run_child(module, folder):
        start = len(calls)
        self_check.main(folder, 0)
        calls[start:] = ["check"]

    def fused(original, *arguments):
        calls.append("fused")
        return original(*arguments)

    monkeypatch.setenv("UNITER_CACHE", str(tmp_path))
    monkeypatch.setattr(self_check, "SCORING_CAPACITY", Capacity(32, 32, 32, 4, 9, 11))
    with interpreting():
        faults.pretend(monkeypatch)
        monkeypatch.setattr(self_check, "run_child", run_child)
        faults.wrap(monkeypatch, Block, "_finish_fused", fused)
        yield calls


def test_only_a_large_call_waits_for_the_check(model, problems, calls, monkeypatch):
    monkeypatch.setattr(predicting, "KERNEL_EXAMPLES", 3)
    examples = rows_of(problems, "vqa")[1][:3]
    predictor = Predictor.from_pretrained(model, precision="fp16")
    expected = [predictor(**example, top=1) for example in examples]
    assert not calls
    assert predictor.batch(examples, 1) == [[pytest.approx(a, abs=0.01)] for [a] in expected]
    assert calls == ["check", "fused"] and not predictor.model.uniter.encoder.uses_kernels

    Predictor.from_pretrained(model, precision="fp16", kernels=False).batch(examples)
    Predictor.from_pretrained(model, precision="fp16", kernels=True)(**examples[0])
    assert calls == ["check", "fused", "fused"]


def test_a_wrong_kernel_is_not_used(model, problems, calls, monkeypatch, caplog):
    faults.wrong_on_the_longest_sequence(monkeypatch)
    predictor = Predictor.from_pretrained(model, precision="fp16", kernels=True)
    predictor.batch(rows_of(problems, "vqa")[1])
    assert calls == ["check"] and "a fused block's output was off" in caplog.text


def test_evaluation_takes_them_by_default(model, problems, calls):
    arguments = model, problems.folder / "vqa", problems.folder / "features"
    expected = evaluate(*arguments, precision="fp16", kernels=False)
    assert not calls
    assert evaluate(*arguments, precision="fp16") == pytest.approx(expected, abs=0.02)
    assert calls[:2] == ["check", "fused"]


@pytest.mark.slow
def test_a_crash_in_the_child_is_a_failure(monkeypatch, tmp_path, caplog):
    code = "from tests.train import faults; faults.in_the_child('crashing_kernel')"
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(self_check, "SCORING_CAPACITY", Capacity(32, 32, 32, 4, 9, 11))
    faults.pretend(monkeypatch)
    config = UniterConfig(hidden_size=64, num_attention_heads=1, intermediate_size=64)
    assert not self_check.kernels_can_score(config, torch.device("cpu"), torch.float16)
    assert "crashed (Segmentation fault)" in caplog.text
