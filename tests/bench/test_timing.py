"""The figures that a clock of known readings must give."""

from itertools import chain, repeat
from types import SimpleNamespace

import pytest
import torch

from uniter.bench import timing
from uniter.model.config import UniterConfig

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "clock", lambda device: clock.now)
    return clock


def test_a_speedup_is_the_median_pass_against_the_fastest_baseline(clock):
    turns = []

    def stepper(name, *seconds):
        """Take two steps of 60 units in each of these times, the first of which is the warm-up."""
        for duration in chain.from_iterable(repeat(time, 2) for time in seconds):
            clock.now += duration
            turns.append(name)
            yield 60

    ours = {"ours": stepper("o", 100, 1, 6, 2), "other": stepper("x", 1, 12, 12, 12)}
    baselines = {"slow": stepper("s", 1, 10, 10, 10), "fast": stepper("f", 7, 6, 3, 20)}
    result = timing.compare_speeds(ours, baselines, "units", 2, 3, CPU)
    assert "".join(turns) == "ooxxssff" * 4
    assert result["units_per_second"] == {"ours": 30, "other": 5, "slow": 6, "fast": 10}
    assert (result["speedup"], result["speedups"]) == (3, {"ours": 3, "other": 0.5})
    assert result["range"]["ours"] == [10, 60]
    assert result["seconds_to_first_step"] == {"ours": 100, "other": 1, "slow": 1, "fast": 7}


def test_a_profile_has_our_operators_alone():
    def stepper(operator):
        while True:
            yield len(operator(torch.ones(3)))

    ours, baselines = {"ours": stepper(torch.sin)}, {"theirs": stepper(torch.cos)}
    [shares] = timing.compare_speeds(ours, baselines, "units", 1, 1, CPU, True)["profiles"].values()
    assert "aten::sin" in shares and "aten::cos" not in shares
    assert sum(shares.values()) == pytest.approx(1)


def test_the_matmul_limit_is_three_multiplications_a_weight_and_token(clock, monkeypatch):
    def multiply(left, right):
        assert left.shape[1] == right.shape[0]
        clock.now += left.numel() * right.shape[1] / 36_000

    monkeypatch.setattr(torch, "mm", multiply)
    sizes = {"hidden_size": 4, "intermediate_size": 7, "num_attention_heads": 1}
    config = UniterConfig(num_hidden_layers=5, **sizes)
    # Five layers of 4 * 16 + 2 * 28 weights take 1,800 multiplications a token.
    assert timing.matmul_limit(config, 9, CPU, torch.float32) == pytest.approx(20)
